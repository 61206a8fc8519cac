"""The manual's table of keys is the schema's."""

import re
import runpy

from harness.config.files import flatten
from harness.config.schema import Config
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference/keys.md"


def test_the_page_is_what_the_script_writes():
    assert PAGE.read_text() == runpy.run_path(ROOT / "scripts/write_keys.py")["page"](), "run scripts/write_keys.py"


def test_the_page_has_every_key_once():
    keys = re.findall(r"^\| `([\w.]+)`", PAGE.read_text(), re.MULTILINE)
    assert sorted(keys) == sorted({*flatten(Config().as_dict()), "stages"})

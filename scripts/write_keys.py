"""Write docs/reference/keys.md from the defaults and the docstrings of the keys in harness/config/schema.py.

python scripts/write_keys.py
"""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path

from harness.config.resolve import FREE_KEYS
from harness.config.schema import Config, Section

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "keys.md"
INTRODUCTION = """\
# Keys

<!-- scripts/write_keys.py writes this page from harness/config/schema.py. -->

A default holds unless the preset or the method's recipe [sets the key](configuration.md). Keys marked † say where or
how a run goes, and not what it computes, so you may change them when you continue a run.
"""


def meanings(section: type[Section]) -> dict[str, str]:
    """The docstring under each key, those of its base classes included."""
    found = {}
    for kind in section.__mro__[: section.__mro__.index(Section)]:
        [definition] = ast.parse(inspect.getsource(kind)).body
        for key, below in pairwise(ast.iter_child_nodes(definition)):
            if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[ast.unparse(key.target)] = " ".join(ast.literal_eval(below.value).split())
    return found


def shown(default: object) -> str:
    if default in (None, [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default, separators=(',', ':'))}`"


def table(section: Section, prefix: str) -> str:
    lines, meaning = ["| Key | Default | Meaning |", "|---|---|---|"], meanings(type(section))
    for name, default in section:
        if not isinstance(default, Section):
            key = prefix + name
            mark = "†" if key.startswith(FREE_KEYS) else ""
            lines.append(f"| `{key}`{mark} | {shown(default)} | {meaning[name]} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    sections = [f"## {name}\n\n{table(own, f'{name}.')}" for name, own in Config() if isinstance(own, Section)]
    return "\n".join([INTRODUCTION, table(Config(), ""), *sections])


if __name__ == "__main__":
    PAGE.write_text(page())

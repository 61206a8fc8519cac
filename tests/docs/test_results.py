"""The tables of docs/results.md are what its commands print from the runs that benchmarks/results/runs/ keeps."""

import shlex

import pytest

from tests.docs.pages import ROOT, blocks
from tests.reports.material import markdown_tables, printed

PAGE, KEPT = ROOT / "docs/results.md", ROOT / "benchmarks/results"
LINES = [line for _, text in blocks(PAGE) for line in text.replace("\\\n", "").splitlines()]
REPORTS = [shlex.split(line)[1:] for line in LINES if line.startswith("cil report") and "--print" in line]


def test_every_folder_of_kept_runs_has_a_table():
    assert {words[1] for words in REPORTS} == {f"runs/{folder.name}" for folder in (KEPT / "runs").iterdir()}
    assert len(REPORTS) == sum("--print" in line for line in LINES)


@pytest.mark.parametrize("words", REPORTS, ids=" ".join)
def test_the_page_has_the_tables_that_its_commands_print(words, monkeypatch):
    monkeypatch.chdir(KEPT)
    tables = markdown_tables(printed(*words))
    on_page = markdown_tables(PAGE.read_text().replace("\n### ", "\n## "))  # so that no heading groups them
    assert tables and [table for table in tables if table not in on_page] == []

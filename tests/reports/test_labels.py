"""A study's row labels reach its report. The runs are made up, so `cil sweep` finds them finished."""

import shutil

import pytest
from markdown_it import MarkdownIt

from harness.report import write_report
from harness.report.formats import as_csv, as_latex
from sharding.errors import InputError
from tests.reports.material import Page, invent_run, markdown_tables, parts, printed

ABLATION = """\
presets: [cifar100-mini]
seeds: [1, 2]
rows:
  Plain DER: {method: der}
  <b>Ours & more: {method: der-contrastive}
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr("launchers.sweeps.runner.write_page", lambda *_: None)  # drawing is what takes the time

    def swept(name, text, *words):
        (tmp_path / f"{name}.yaml").write_text(text)
        output = printed("sweep", tmp_path / f"{name}.yaml", *words, "--out", tmp_path / "out", "--no-check-data")
        assert " 0 to run" in output

    return swept


@pytest.fixture
def out(tmp_path, sweep):
    for seed in 1, 2:
        invent_run(tmp_path / f"out/a{seed}", [50.0 + seed], {"method": "der", "seed": seed})
        invent_run(tmp_path / f"out/b{seed}", [60.0 + seed], {"method": "der-contrastive", "seed": seed})
    sweep("ablation", ABLATION)
    return tmp_path / "out"


def names(table):
    return [row[0] for row in table.texts()]


def test_labels_name_the_rows_and_curves_of_a_later_report(out, tmp_path):
    moved = shutil.move(out, tmp_path / "moved")
    page = Page(write_report([moved / "a1", moved / "b2"], tmp_path / "page.html"))
    assert [row[0] for row in page.tables["Summary"][0][1:]] == ["<b>Ours & more", "Plain DER"]
    assert "b" not in page.tags
    found = parts(moved)
    assert [series.label for series in found["accuracy"].series] == ["<b>Ours & more", "Plain DER"]
    assert "the mean of 2 runs" in found["accuracy"].caption
    assert [row[1] for row in found["runs"].texts()] == ["<b>Ours & more"] * 2 + ["Plain DER"] * 2
    assert r"Ours \& more" in as_latex(found["summary"])
    assert parts(moved / "a1")["accuracy"].series[0].label == "Plain DER"


def test_a_csv_file_has_the_label_beside_the_settings_that_programs_look_for(out):
    header, _, der = (line.split(",")[:2] for line in as_csv(parts(out)["summary"]).splitlines())
    assert (header, der) == (["Experiment", "Experiment label"], ["der", "Plain DER"])


def test_a_label_belongs_to_its_experiment_and_not_to_a_folder(out):
    shutil.rmtree(out / "a1")
    invent_run(out / "a1", [40.0], {"method": "replay", "seed": 1})
    assert names(parts(out)["summary"]) == ["<b>Ours & more", "Plain DER", "replay"]


def test_two_experiments_with_one_label_are_told_apart(out, sweep):
    invent_run(out / "small", [30.0], {"method": "der", "seed": 1, "protocol.memory": 40})
    sweep("ablation", ABLATION, "protocol.memory=40", "--count=1")
    assert names(parts(out)["summary"])[1:] == [
        "Plain DER (der, protocol.memory=200)",
        "Plain DER (der, protocol.memory=40)",
    ]


def test_a_label_that_is_its_methods_name_does_not_say_it_twice(out, sweep):
    invent_run(out / "small", [30.0], {"method": "der", "seed": 1, "protocol.memory": 40})
    sweep("ablation", ABLATION.replace("Plain DER", "der"))
    sweep("ablation", ABLATION.replace("Plain DER", "der"), "protocol.memory=40", "--count=1")
    assert names(parts(out)["summary"])[1:] == ["der (protocol.memory=200)", "der (protocol.memory=40)"]


def test_a_renamed_row_loses_its_old_label(out, sweep):
    sweep("ablation", ABLATION.replace("Plain DER", "Baseline"))
    assert names(parts(out)["summary"]) == ["<b>Ours & more", "Baseline"]


def test_one_of_the_studies_that_share_a_folder_has_its_own_runs_labels_and_order(out, sweep):
    invent_run(out / "c", [70.0], {"method": "der-contrastive", "method.view_bank": 8, "seed": 1})
    sweep("bank", "presets: [cifar100-mini]\nseeds: [1]\nrows: {Fresh: {}, Bank: {method.view_bank: 8}}")
    assert names(parts(out)["summary"]) == ["Bank", "<b>Ours & more / Fresh", "Plain DER"]
    command = ["report", out, "--study", "bank", "--metrics", "last", "--print", "summary"]
    [table] = markdown_tables(printed(*command))
    assert table[1:] == [["Fresh", "61.00", "1"], ["Bank", "70.00", "1"]]
    [table] = markdown_tables(printed(*command, "--sort", "last"))
    assert [row[0] for row in table[1:]] == ["Bank", "Fresh"]
    with pytest.raises(InputError, match="Did you mean bank"):
        printed("report", out, "--study", "bnk")


def test_a_label_can_be_the_reference(out):
    assert parts(out, reference="Plain DER")["differences"].texts()[0][:2] == [
        "<b>Ours & more",
        "+10.00 [+10.00, +10.00]",
    ]


def test_keys_that_were_asked_for_replace_the_labels(out):
    assert names(parts(out, rows=["method"])["summary"]) == ["der", "der-contrastive"]


def test_a_table_with_columns_keeps_the_labels_unless_they_name_the_columns(out):
    assert names(parts(out, columns=["seed"])["table"]) == ["Plain DER", "<b>Ours & more"]
    assert names(parts(out, columns=["seed"])["summary"])[::2] == ["Plain DER (seed=1)", "Plain DER (seed=2)"]
    assert names(parts(out, columns=["method"])["table"]) == ["all runs"]


def test_a_label_stays_text_under_a_printed_table(out, sweep):
    sweep("ablation", ABLATION.replace("Plain DER", '"# *DER*\\e"'))
    html = MarkdownIt().render(printed("report", out / "a1", "--print", "tasks"))
    assert "<p># *DER*  on cifar100-mini" in html


def test_damaged_labels_are_refused_by_name_and_stop_no_study(out, sweep, caplog):
    (out / "ablation.rows.json").write_text('{"format": 1, "runs": [3]}')
    with pytest.raises(InputError, match=r"ablation\.rows\.json is damaged.*Delete it"):
        parts(out)
    sweep("ablation", ABLATION)
    assert "labels were not saved" in caplog.text

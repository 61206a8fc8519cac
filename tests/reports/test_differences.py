"""`cil report --reference`: differences between runs of the same class order and seed."""

import csv

import pytest
from scipy.stats import ttest_rel

from harness.report.formats import as_csv, as_latex
from sharding.errors import InputError
from tests.reports.material import invent_run, markdown_tables, parts, printed

# By method, the accuracy for each seed. Seeds differ far more than methods, so only pairing can tell them apart.
ACCURACY = {
    "der": {1: 40.0, 2: 60.0, 3: 80.0, 4: 5.0},
    "foster": {3: 82.5, 1: 42.0, 2: 61.5, 9: 99.0},
    "icarl": {1: 39.0, 2: 63.0, 3: 80.5},
    "wa": {1: 30.0, 2: 50.1},
    "bic": {2: 70.0},
    "replay": {7: 50.0},
    "ucir": {1: 35.0, 2: 54.0, 3: 74.5},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for method, by_seed in ACCURACY.items():
        for number, (seed, accuracy) in enumerate(by_seed.items()):
            invent_run(folder / f"{method}-{number}", [accuracy, accuracy], {"method": method, "seed": seed})
    invent_run(folder / "foster-copy", [42.0, 42.0], {"method": "foster", "seed": 1})
    invent_run(folder / "foster-unfinished", [1.0], {"method": "foster", "seed": 4}, tasks=2)
    invent_run(folder / "foster-order", [1.0, 1.0], {"method": "foster", "seed": 4, "protocol.order": "der-2"})
    return folder


@pytest.fixture(scope="module")
def table(runs):
    return parts(runs, reference="der", metrics=["last"])["differences"]


def test_the_interval_is_students_over_finished_runs_of_the_same_order_and_seed(table):
    foster = next(row for row in csv.DictReader(as_csv(table).splitlines()) if row["Experiment"] == "foster")
    interval = ttest_rel([42.0, 61.5, 82.5], [40.0, 60.0, 80.0]).confidence_interval(0.95)
    found = [float(foster[name]) for name in ("Δ Last", "Δ Last low", "Δ Last high", "Pairs")]
    assert found == pytest.approx([2.0, interval.low, interval.high, 3])


def test_each_row_says_what_its_pairs_can_tell(table):
    assert {row[0]: row[1:] for row in table.texts()} == {
        "foster": ["+2.00 [+0.76, +3.24]", "3", "higher"],
        "ucir": ["-5.50 [-6.74, -4.26]", "3", "lower"],
        "icarl": ["+0.83 [-4.19, +5.85]", "3", "too few pairs to tell"],
        "wa": ["-9.95 [-10.59, -9.31]", "2", "too few pairs to tell"],
        "bic": ["+10.00", "1", "too few pairs to tell"],
        "replay": ["–", "0", "no pairs"],
    }


def test_the_command_prints_the_differences_with_a_verdict_for_each_metric(runs, tmp_path):
    folders = [*runs.glob("der-*"), *runs.glob("foster-*")]
    options = ["--reference", runs / "der-0", "--metrics", "avg,last,forgetting", "--out", tmp_path / "page.html"]
    [(header, foster)] = markdown_tables(printed("report", *folders, *options))
    assert header == ["Experiment", "Δ Avg", "Δ Last", "Δ Forgetting", "Pairs", "Verdict"]
    assert foster[-1] == "Avg, Last: higher; Forgetting: equal"
    assert "+2.00 [+0.76, +3.24]" in (tmp_path / "page.html").read_text()


def test_pairs_never_cross_protocols_or_splits(tmp_path):
    invent_run(tmp_path / "a", [50.0], {"method": "der"})
    invent_run(tmp_path / "b", [53.0], {"method": "wa"})
    invent_run(tmp_path / "c", [90.0], {"method": "wa", "data.validation_per_class": 5})
    output = printed("report", tmp_path, "--reference", "der", "--print", "differences")
    test, validation = markdown_tables(output)
    assert (test[1][:2], validation[1][1:]) == (["wa", "+3.00"], ["0", "no pairs"])
    assert "der has no runs on this protocol" in output


def test_a_reference_must_name_one_row(tmp_path):
    invent_run(tmp_path / "a", [50.0], {"method": "der"})
    invent_run(tmp_path / "b", [50.0], {"method": "der", "seed": 5})
    with pytest.raises(InputError, match=r"no row 'dre'.*'der'"):
        parts(tmp_path, reference="dre")
    invent_run(tmp_path / "c", [50.0], {"method": "der", "protocol.memory": 40})
    with pytest.raises(InputError, match=r"'der' fits 2 rows.*'der, protocol.memory=40'"):
        parts(tmp_path, reference="der")


def test_latex_has_true_minus_signs_and_wraps_a_long_verdict(runs):
    latex = as_latex(parts(runs, reference="der", metrics=["last", "forgetting"])["differences"])
    assert latex.startswith(r"\begin{tabular}{lrrrp{4cm}}") and "ucir & $-$5.50 {[}$-$6.74, $-$4.26{]} &" in latex


def test_runs_share_a_mean_only_if_their_frozen_extractors_ran_in_the_same_precision(tmp_path):
    older = {"train.frozen_precision": None, "train.classifier_views": None}
    invent_run(tmp_path / "older", [10.0], {"seed": 1, **older})
    invent_run(tmp_path / "gpu", [20.0], {"seed": 2}, frozen_precision="same")
    invent_run(tmp_path / "cpu", [70.0], {"seed": 3}, frozen_precision="int8")
    rows = parts(tmp_path, metrics=["last"])["summary"].texts()
    assert {("int8" in row[0], row[1]) for row in rows} == {(True, "70.00"), (False, "15.00 ± 7.07")}

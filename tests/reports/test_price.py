"""Prices in tables, accuracy against them, and the areas under those lines."""

import pytest

from harness.report.contents import Choices, contents
from harness.report.runs import find_runs
from harness.studies.labels import RowLabel, Winner
from harness.studies.study import load_study
from tests.reports.material import invent_run, parts

# method, memory key, MB, accuracy
ROWS = [
    ("replay", 100, 2, 40),
    ("replay", 200, 4, 60),
    ("replay", 400, 8, 70),
    ("der", 100, 3, 50),
    ("der", 400, 9, 80),
]


@pytest.fixture(scope="module")
def budgets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    for method, memory, megabytes, accuracy in ROWS:
        price = {"exemplars": memory, "memory_mb": megabytes, "tflop": 5.0}
        invent_run(
            folder / f"{method}{memory}",
            [accuracy, accuracy - 10],
            {"method": method, "protocol.memory": memory},
            **price,
        )
    return folder


def test_a_price_is_shown_where_rows_differ_in_it_and_can_always_be_asked_for(budgets):
    found = parts(budgets)
    assert found["summary"].header[-3:] == ["Exemplars", "Memory (MB)", "Runs"]
    assert "arithmetic" not in found and "arithmetic-areas" not in found
    asked = parts(budgets, metrics=["tflop", "memory_mb"], sort="memory_mb")["summary"].texts()
    assert [row[1:3] for row in asked] == [["5.00", f"{size}.00"] for size in (2, 3, 4, 8, 9)]


def test_each_method_has_a_line_and_an_area_over_the_costs_that_both_cover(budgets):
    found = parts(budgets)
    lines = {line.label: (line.x, line.y) for line in found["memory"].series}
    assert lines == {"der": ([3, 9], [45, 75]), "replay": ([2, 4, 8], [35, 55, 65])}
    # From 3 to 8 MB. Avg of der goes from 45 to 70, and of replay from 45 over 55 at 4 MB to 65.
    areas = {row[0]: [round(cell.value, 6) for cell in row[1:]] for row in found["memory-areas"].rows}
    assert areas == {"der": [2.875, 2.625, 57.5, 52.5], "replay": [2.9, 2.65, 58, 53]}


def test_two_settings_of_a_method_at_one_cost_are_not_joined(tmp_path):
    for rate in 0.1, 0.2:
        for memory in 100, 200:
            keys = {"method": "replay", "train.lr": rate, "protocol.memory": memory}
            invent_run(tmp_path / f"{rate}-{memory}", [100 * rate], keys, memory_mb=memory)
    lines = {line.label: (line.x, line.y) for line in parts(tmp_path)["memory"].series}
    assert lines == {f"replay, train.lr={rate}": ([100, 200], [100 * rate] * 2) for rate in (0.1, 0.2)}


def test_a_study_runs_each_row_at_each_value_of_over(tmp_path):
    rows = "rows:\n  A: {method: der}\n  B: {method: replay, over: {train.lr: 0.3}}\n"
    (tmp_path / "study.yaml").write_text("presets: [demo]\nover: {protocol.memory: [20, 40]}\n" + rows)
    runs = load_study(tmp_path / "study.yaml").runs()
    assert [(run.label, run.config.protocol.memory) for run in runs] == [("A", 20), ("A", 40), ("B", 200)]
    assert runs[2].config.train.lr == 0.3


def test_a_tuned_row_keeps_one_line_whatever_each_budget_chose(tmp_path):
    for memory, rate in (100, 0.1), (200, 0.3):
        invent_run(tmp_path / str(memory), [memory / 4], {"method": "der", "protocol.memory": memory, "train.lr": rate})
    runs = find_runs([tmp_path])
    for run in runs:
        run.labels[row := RowLabel("fair", "Mine")] = 0
        run.winners[row] = Winner(f"train.lr={run.config.train.lr}", "avg", 50.0, 2, 2)
    [table] = contents(runs, "", Choices(columns=["protocol.memory"], metrics=["avg"])).sections[0].tables
    assert [[cell for cell in line if "." in cell or cell == "Mine"] for line in table.texts()] == [
        ["Mine", "25.00", "50.00"]
    ]

"""Tables and figures that go into a paper as they are."""

import csv
import re
from itertools import combinations, product

import pytest
from matplotlib import rc_context
from matplotlib.legend import Legend

from harness.report import charts, write_report
from harness.report.formats import Table, as_csv, as_latex, as_markdown
from sharding.errors import InputError
from tests.reports.material import Page, invent_run, markdown_tables, parts, printed


@pytest.fixture
def three(tmp_path):
    invent_run(tmp_path / "runs/a", [70.0, 60.001], {"method": "der"}, forgetting=9.0)
    invent_run(tmp_path / "runs/b", [60.0, 60.004], {"method": "wa"}, forgetting=7.0)
    invent_run(tmp_path / "runs/c", [50.0, 40.0], {"method": "bic"}, forgetting=8.0)
    return tmp_path / "runs"


def test_latex_marks_the_best_figures_as_printed_and_none_where_all_are_equal(three):
    assert as_latex(parts(three)["summary"]).splitlines()[4:7] == [
        r"der & \textbf{65.00} & \textbf{60.00} & 9.00 & 1.50 & 2.0 & 1 \\",
        r"wa & 60.00 & \textbf{60.00} & \textbf{7.00} & 1.50 & 2.0 & 1 \\",
        r"bic & 45.00 & 40.00 & 8.00 & 1.50 & 2.0 & 1 \\",
    ]
    by_column = as_latex(parts(three, columns=["preset"], metrics=["forgetting"])["table"])
    assert by_column.count("textbf") == 1 and r"wa & \textbf{7.00}" in by_column


def test_a_measurement_with_no_better_direction_has_no_best(tmp_path):
    for method, distance in ("der", 0.1), ("wa", 0.2):
        invent_run(tmp_path / method, [50.0], {"method": method}, measurements=[{"token_min_distance": distance}])
    latex = as_latex(parts(tmp_path)["more-metrics"])
    assert "0.2000" in latex and "textbf" not in latex


def test_latex_spells_out_the_greek_letters_that_pdflatex_refuses():
    latex = as_latex(Table("t", "", ["Δ Avg"], [["λ = 2 × α"]]))
    assert r"$\Delta$ Avg" in latex and r"$\lambda$ = 2 $\times$ $\alpha$" in latex


def test_an_empty_column_is_left_out_for_readers_and_kept_for_programs(three, tmp_path):
    table = parts(three, metrics=["last", "fwt"])["summary"]
    assert markdown_tables(as_markdown(table))[0][0] == ["Experiment", "Last", "Runs"]
    assert as_latex(table).splitlines()[:3:2] == [r"\begin{tabular}{lrr}", r"Experiment & Last & Runs \\"]
    assert as_csv(table).startswith("Experiment,Last,FWT,Runs") and "No row has FWT." in table.caption
    page = Page(write_report([three], tmp_path / "page.html", metrics=["last", "fwt"], comparison_only=True))
    assert page.tables["Summary"][0][:2] == [["Experiment", "Last", "Runs"], ["wa", "60.00", "1"]]


def test_the_comparisons_files_can_be_exported_alone(three, tmp_path):
    printed("report", three, "--export", tmp_path / "paper", "--comparison-only")
    tables = [
        f"{name}.{kind}" for name in ("summary", "more-metrics", "prices", "runs") for kind in ("csv", "md", "tex")
    ]
    figures = [f"{name}.{kind}" for name in ("accuracy", "task-accuracy") for kind in ("pdf", "png")]
    assert {file.name for file in (tmp_path / "paper").iterdir()} == {*tables, *figures}


def test_tables_are_printed_as_markdown_and_nothing_is_written(three):
    invent_run(three / "d", [50.0], {"method": "bic", "seed": 5}, tasks=2)
    output = printed("report", three, "--metrics", "forgetting,last", "--print", "summary,runs")
    summary, runs = markdown_tables(output)
    assert summary == [
        ["Experiment", "Forgetting", "Last", "Runs"],
        ["wa", "7.00", "60.00", "1"],
        ["bic", "8.00", "40.00", "1"],
        ["der", "9.00", "60.00", "1"],
    ]
    assert len(runs) == 5 and "test accuracy" in output and "Unfinished, and so in no mean: 1 run." in output
    assert not (three / "report.html").exists()
    [tasks] = markdown_tables(printed("report", three / "c", "--print", "tasks"))
    assert [row[2] for row in tasks] == ["Top-1", "50.00", "40.00"]


def test_printing_a_table_that_the_report_lacks_is_refused(three, tmp_path):
    with pytest.raises(InputError, match=r"no table 'differences'.*summary"):
        printed("report", three, "--print", "differences", "--out", tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_each_of_34_curves_can_be_told_from_the_others_and_found_in_a_legend(tmp_path):
    for number in range(34):
        invent_run(tmp_path / str(number), [90.0, 80.0 - number], {"method": "der", "protocol.memory": 100 + number})
    with rc_context(charts.STYLE):
        figure = parts(tmp_path)["accuracy"].figure()
        figure.draw_without_rendering()
    legends, last_by_name = figure.findobj(Legend), {}
    for axes, legend in zip(figure.axes, legends, strict=True):
        last_by_colour = {line.get_color(): line.get_ydata()[-1] for line in axes.lines}
        assert len(last_by_colour) == len(axes.lines) <= 7
        for text, sample in zip(legend.get_texts(), legend.get_lines(), strict=True):
            last_by_name[text.get_text()] = last_by_colour[sample.get_color()]
    assert last_by_name == {f"der, protocol.memory={100 + number}": 80 - number for number in range(34)}
    assert len({axes.get_ylim() for axes in figure.axes}) == 1
    boxes = [part.get_tightbbox() for part in (*figure.axes, *legends)]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize("folder", ["", "a"])
def test_every_table_and_figure_names_its_split(tmp_path, folder):
    for name, weight in ("a", 0.5), ("b", 1):
        invent_run(tmp_path / name, [70.0, 60.0], {"method.lambda1": weight, "data.validation_per_class": 5})
    found = parts(tmp_path / folder, columns=[] if folder else ["seed"])
    assert len(found) > 5
    for name, part in found.items():
        if isinstance(part, Table):
            assert {row["Split"] for row in csv.DictReader(as_csv(part).splitlines())} == {"validation"}
            notes = [as_markdown(part).splitlines()[-1], as_latex(part).splitlines()[-2]]
        else:
            notes = [part.figure().texts[0].get_text()]
        assert all(" on the validation images." in note for note in notes)
        if name in ("summary", "table", "lambdas", "matrix"):  # no axis and no header says what their figures are
            assert all("ccuracy (" in note for note in notes)
    assert re.search(r"split\s+validation", printed("status", tmp_path / "a"))


def test_a_table_with_columns_counts_its_runs_once_for_readers(tmp_path):
    for method, memory, seed in product(("der", "wa"), (40, 80), (1, 2)):
        if (method, memory, seed) != ("wa", 80, 2):
            invent_run(
                tmp_path / f"{method}{memory}{seed}",
                [50.0],
                {"method": method, "protocol.memory": memory, "seed": seed},
            )
    table = parts(tmp_path, columns=["protocol.memory"], metrics=["last"])["table"]
    assert markdown_tables(as_markdown(table))[0] == [
        ["Experiment", "protocol.memory=40: Last", "protocol.memory=80: Last", "Runs"],
        ["der", "50.00 ± 0.00", "50.00 ± 0.00", "2"],
        ["wa", "50.00 ± 0.00", "50.00", "2, 1"],
    ]
    assert [row["protocol.memory=80: Runs"] for row in csv.DictReader(as_csv(table).splitlines())] == ["2", "1"]


def test_tables_and_legends_have_one_order_of_rows(three):
    found, order = parts(three), ["der", "wa", "bic"]
    for name, column in ("summary", 0), ("more-metrics", 0), ("runs", 1):
        assert [row[column] for row in found[name].texts()] == order
    assert found["accuracy"].entries() == found["task-accuracy"].entries() == order

import io
import json
import shutil
from html import escape

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from harness.report import figure_images, write_report
from harness.report.formats import Table, as_csv, as_latex, as_markdown
from harness.report.groups import Mean
from sharding.errors import InputError
from tests.reports.material import CLASSES, Page, invent_run, parts, read_csv
from tests.support import cil, run_tiny


def test_a_run_ends_with_its_own_page(colour_run):
    page, results = Page(colour_run / "report.html"), json.loads((colour_run / "results.json").read_text())
    (by_task,) = page.tables["After each task"]
    assert [row[2] for row in by_task[1:]] == [f"{accuracy:.2f}" for accuracy in results["step_accuracy"]]
    assert {"Accuracy matrix", "Time per phase", "cec", "cfc", f"{results['avg']:.2f}"} <= set(page.texts)
    assert page.tags.count("svg") == 4


def test_a_failing_page_is_a_warning_and_is_written_next_time(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    (folder / "report.html").unlink()
    (folder / "analysis.json").write_text("{")
    done = cil("run", folder / "config.yaml", "--out", folder)
    assert done.returncode == 0 and "report.html was not written" in done.stderr
    (folder / "analysis.json").unlink()
    assert run_tiny(folder, ranks=2, page=True)["status"] == "complete"
    assert "Accuracy matrix" in Page(folder / "report.html").texts


def test_a_mean_holds_only_finished_repeats_of_one_experiment(tmp_path):
    for name, last in ("der-1", 50.0), ("der-2", 54.0), ("der-3", 58.0):
        invent_run(tmp_path / name, [80.0, last], {"protocol.order": name})
    invent_run(tmp_path / "same-again", [80.0, 50.0], {"data.workers": 3})
    invent_run(tmp_path / "unfinished", [1.0], {"seed": 2}, tasks=2)
    invent_run(tmp_path / "unstarted", [], {"seed": 3}, tasks=2)
    invent_run(tmp_path / "memory", [9.0, 2.0], {"protocol.memory": 40})
    invent_run(tmp_path / "other-data", [9.0, 3.0], {"seed": 4}, dataset={"fingerprint": "xyz"})
    invent_run(tmp_path / "resized", [9.0, 4.0], {"seed": 5}, dataset={"fingerprint": "abc", "max_side": 24})
    invent_run(tmp_path / "validation", [9.0, 5.0], {"data.validation_per_class": 5})
    invent_run(tmp_path / "z-protocol", [9.0, 6.0], preset="cifar100-b0-5")

    page = Page(write_report([tmp_path], tmp_path / "report.html"))
    mini, validation, other = page.tables["Summary"]
    assert mini[0] == ["Experiment", "Avg", "Last", "Forgetting", "Mean parameters (M)", "Minutes", "Runs"]
    assert [(row[2], row[6]) for row in mini[1:]] == [
        ("54.00 ± 4.00", "3"),
        ("4.00", "1"),
        ("3.00", "1"),
        ("2.00", "1"),
    ]
    assert len({row[0] for row in mini}) == 5 and "protocol.memory=40" in mini[4][0]
    assert (validation[1][2], other[1][2]) == ("5.00", "6.00")
    assert "cifar100-mini, validation accuracy" in page.texts and "unfinished (unfinished)" in page.texts
    status = {row[0]: row[4] for row in page.tables["Runs"][0]}
    assert (status["same-again"], status["unfinished"]) == ("a repeat, counted once", "unfinished, 1 of 2 tasks")


@pytest.mark.parametrize("steps", [[], [61.0]])
def test_an_unfinished_run_is_reported_as_such(tmp_path, steps):
    folder = invent_run(tmp_path / "run", steps, tasks=5)
    (folder / "metrics.jsonl").write_text(
        '{"task": 0, "stage": "train", "step": 1, "loss": 2, "ce": 2}\n{"task": 0, "s'
    )
    text = " ".join(Page(write_report([folder], folder / "report.html")).texts)
    assert f"cover {len(steps)} of its 5 tasks" in text and "Losses" in text


@pytest.fixture
def grid(tmp_path):
    for one in 0.5, 1:
        for two in 0.7, 2, 10:
            invent_run(tmp_path / f"{one}-{two}", [10 * one + two], {"method.lambda1": one, "method.lambda2": two})
    return tmp_path


def test_a_lambda_grid_gets_a_heat_map(grid):
    heat = parts(grid)["lambdas"]
    assert (heat.rows, heat.columns) == (["1", "0.5"], ["0.7", "2", "10"])
    assert heat.values == [[10.7, 12, 20], [5.7, 7, 15]]


def test_a_random_search_gets_a_scatter(tmp_path):
    points = [(0.3141, 0.2718, 50.0), (0.5772, 0.1414, 60.0), (0.6931, 0.1618, 55.0)]
    for one, two, accuracy in points:
        invent_run(tmp_path / str(one), [accuracy], {"method.lambda1": one, "method.lambda2": two})
    assert sorted(parts(tmp_path)["lambdas"].points) == sorted((two, one, avg) for one, two, avg in points)


def test_rows_and_columns_are_chosen_by_key_and_hide_no_difference(grid):
    invent_run(grid / "warm", [99.0], {"method.lambda1": 1, "method.lambda2": 2, "method.temperature": 0.5})
    table = parts(grid, rows=["method.lambda1"], columns=["method.lambda2"], metrics=["last"])["table"]
    assert table.header[1:-1:2] == ["lambda2=0.7: Last", "lambda2=2: Last", "lambda2=10: Last"]
    assert [[row[0], *row[1:-1:2]] for row in table.texts()] == [
        ["lambda1=0.5, temperature=0.1", "5.70", "7.00", "15.00"],
        ["lambda1=1, temperature=0.1", "10.70", "12.00", "20.00"],
        ["lambda1=1, temperature=0.5", "–", "99.00", "–"],
    ]


def test_published_figures_stand_beside_the_same_protocol_only(tmp_path):
    invent_run(tmp_path / "a", [70.0] * 10, {"method": "der", "method.view_bank": 8}, "cifar100-b0-10", images=1000)
    invent_run(tmp_path / "b", [70.0] * 10, {"method": "der"}, images=1000)
    found = parts(tmp_path)
    ours, theirs = found["1-cifar100-b0-10-published"].texts()
    assert (ours[2], theirs[2]) == ("70.00", "75.36 ± 0.36") and "view bank" in theirs[-1]
    assert found["1-cifar100-b0-10-accuracy"].series[-1].y[-1] == 65.221
    assert "2-cifar100-mini-published" not in found and len(found["2-cifar100-mini-accuracy"].series) == 1


NAMES = ["<script>", "=1+1", "a_b%", "*x*|[y](z)", "-2, \\a\nb"]
AWKWARD = Table("t", "T", ["=name", "Avg"], [[name, Mean(-1.5, 0.25)] for name in NAMES])


def test_names_stay_text_in_csv(tmp_path):
    (tmp_path / "t.csv").write_text(as_csv(AWKWARD), newline="")
    rows = read_csv(tmp_path / "t.csv")
    assert [row["'=name"] for row in rows] == ["<script>", "'=1+1", "a_b%", "*x*|[y](z)", "'-2, \\a\nb"]
    assert (rows[0]["Avg"], rows[0]["Avg deviation"]) == ("-1.5", "0.25")


def test_names_stay_text_in_markdown():
    html = MarkdownIt().enable("table").render(as_markdown(AWKWARD))
    assert [name for name in NAMES if f"<td>{escape(name.replace(chr(10), ' '))}</td>" not in html] == []


def test_names_stay_text_in_latex():
    cells = [line.removesuffix(r" & $-$1.50 $\pm$ 0.25 \\") for line in as_latex(AWKWARD).splitlines()[4:-2]]
    assert cells == [
        r"\textless{}script\textgreater{}",
        "=1+1",
        r"a\_b\%",
        r"{*}x{*}\textbar{}{[}y{]}(z)",
        r"-2, \textbackslash{}a b",
    ]


def test_names_stay_text_in_the_page_and_its_plots(analysed_run):
    page = Page(analysed_run / "report.html")
    assert "script" not in page.tags and "<script>" in page.texts
    assert [row[-1] for row in page.tables["After each task"][0][1:]] == [
        ", ".join(CLASSES[i : i + 2]) for i in (0, 2, 4)
    ]
    assert {f"{name} ({label // 2 + 1})" for label, name in enumerate(CLASSES)} <= set(page.texts)


def test_the_command_exports_tables_and_figures(tmp_path):
    folders = [invent_run(tmp_path / name, [80.0, 61.125], {"seed": seed}) for seed, name in enumerate(NAMES[:3])]
    for seed in range(3, 9):  # too many for a section on each
        folders.append(invent_run(tmp_path / str(seed), [], {"seed": seed}, tasks=2))
    done = cil("report", *folders, "--out", tmp_path / "new/page.html", "--export", tmp_path / "files")
    assert done.returncode == 0, done.stderr
    (summary,) = read_csv(tmp_path / "files/summary.csv")
    assert (summary["Last"], summary["Minutes"], summary["Runs"]) == ("61.125", "2.0", "3")
    assert [row["Run"] for row in read_csv(tmp_path / "files/runs.csv")][:3] == ["<script>", "'=1+1", "a_b%"]
    assert r"a\_b%" in (tmp_path / "files/runs.md").read_text()
    assert r"a\_b\%" in (tmp_path / "files/runs.tex").read_text()
    assert (tmp_path / "files/accuracy.pdf").read_bytes().startswith(b"%PDF")


def test_figure_images_are_pngs(tiny_run):
    images = figure_images(tiny_run)
    assert list(images) == ["accuracy", "matrix", "losses", "time"]
    assert {Image.open(io.BytesIO(content)).format for content in images.values()} == {"PNG"}


@pytest.mark.parametrize(
    ("folder", "out", "options", "message"),
    [
        ("missing", "r.html", {}, "is not a folder"),
        ("empty", "r.html", {}, "holds no run"),
        ("run", "run/results.json", {}, "should end in .html"),
        ("run", "r.html", {"rows": ["method.lamda1"]}, "Did you mean method.lambda1"),
        ("run", "r.html", {"metrics": ["forgeting"]}, "Did you mean forgetting"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(tmp_path, folder, out, options, message):
    before = (invent_run(tmp_path / "run", [50.0]) / "results.json").read_bytes()
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        write_report([tmp_path / folder], tmp_path / out, **options)
    assert not (tmp_path / "r.html").exists() and (tmp_path / "run/results.json").read_bytes() == before


def test_one_runs_summary_has_the_metrics_that_were_asked_for(tmp_path):
    run = invent_run(tmp_path / "run", [90.0, 70.0])
    assert parts(run, metrics=["last"])["summary"].header == ["Experiment", "Last", "Runs"]
    assert "BWT" in parts(run)["summary"].header


def test_a_table_by_class_order_is_not_warned_of_for_its_class_orders(tmp_path):
    for method, order in [("der", "der-1"), ("der", "der-2"), ("icarl", "der-1")]:
        invent_run(tmp_path / f"{method}-{order}", [90.0, 70.0], {"method": method, "protocol.order": order})
    warning = "do not all cover the same class orders"
    assert warning not in parts(tmp_path, columns=["protocol.order"])["table"].caption
    assert warning in parts(tmp_path, columns=["method"])["table"].caption

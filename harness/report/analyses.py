"""The figures of `cil analyze`."""

from collections.abc import Iterator, Sequence

from harness.report.charts import Chart, Heat, Lines, Series
from harness.report.figures import classes_seen, curves, numbered
from harness.report.groups import Group
from harness.report.runs import Run

# key in analysis.json: title, caption, whether a value belongs to a step (or else to a task), what it measures
CURVES = {
    "plasticity": (
        "Plasticity of each module",
        "A new linear classifier on one module's features, among its own task's classes (the paper's Fig. 3).",
        False,
        "Top-1 accuracy (%)",
    ),
    "task_identity": (
        "Task-identity accuracy",
        "How often the predicted class belongs to the right task (the paper's Fig. 9).",
        True,
        "Right task (%)",
    ),
    "old_as_new": (
        "Old images taken for new classes",
        "The share of the old tasks' images that get a class of the newest task (the paper's Fig. 10).",
        True,
        "Old images (%)",
    ),
}


def compared(groups: Sequence[Group]) -> Iterator[Chart]:
    seen = classes_seen(groups[0].first)
    for key, (heading, caption, by_step, measure) in CURVES.items():
        places = seen if by_step else range(1, len(seen) + 1)
        if series := curves(groups, lambda run, key=key: run.analysis.get(key), places):  # type: ignore[misc]
            yield Lines(key.replace("_", "-"), heading, caption, "Classes seen" if by_step else "Task", measure, series)


def of_run(run: Run) -> Iterator[Chart]:
    analysis = run.analysis
    tasks, norms = numbered(analysis.get("tasks", 0)), analysis.get("feature_norms", {})
    for when, matrix in norms.items():
        heading = f"Feature norms {when} adjustment" if len(norms) > 1 else "Feature norms"
        caption = "The mean length of each module's features on each task's images (the paper's Figs. 2 and 5)."
        yield Heat(f"norms-{when}", heading, caption, "Images of task", "Module", matrix, tasks, tasks)
    if matrix := analysis.get("task_confusion"):
        heading, caption = "Confusion between tasks", "Where the latest model puts each task's images, in percent."
        yield Heat("confusion", heading, caption, "Predicted task", "Images of task", matrix, tasks, tasks, (0, 100))
    if classes := analysis.get("tsne"):
        names = run.results["class_names"]
        series = [Series(f"{names[own['class']]} ({own['task'] + 1})", own["x"], own["y"]) for own in classes]
        caption = "The latest model's features of held-out images, by class and its task (the paper's Fig. 7)."
        yield Lines("tsne", "t-SNE", caption, "", "", series, "scattered")

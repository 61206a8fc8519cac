"""The summaries that `cil run`, `cil eval` and `cil analyze` print at their end."""

from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import Any

from harness.config import Config
from harness.studies.published import published_figures
from harness.terminal import command
from launchers.columns import print_table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def print_results(config: Config, results: dict[str, Any], out: Path) -> None:
    print(f"\n{config.method.name} on {config.preset}, {results['evaluated_on']} accuracy in percent")
    if "scored_on" in results:
        print(f"Scored on {results['scored_on']}.")
    columns = accumulate(results["classes_per_task"]), results["step_accuracy"], results["step_accuracy_top5"]
    rows = [
        [task, classes, _figure(top1), _figure(top5)]
        for task, (classes, top1, top5) in enumerate(zip(*columns, strict=True), start=1)
    ]
    rows += [[name, "", _figure(results[name]), _figure(results[f"{name}_top5"])] for name in ("avg", "last")]
    print_table(["task", "classes", "top-1", "top-5"], rows)
    print(
        f"forgetting {_figure(results['forgetting'])}, bwt {_figure(results['bwt'])}, "
        f"{results['params_millions']:.2f} M parameters on average, "
        f"{timedelta(seconds=round(sum(results['seconds'].values())))}"
    )
    _print_published(config, results)
    if warnings := results.get("warnings"):
        print(f"These figures come with {len(warnings)} warning(s). To read them: {command('cil', 'status', out)}")
    print(f"Results are in {out}")


def _print_published(config: Config, results: dict[str, Any]) -> None:
    for published in published_figures(config, results):
        if names := [name for name in published.figures if results.get(name) is not None]:
            print(f"\nBeside {published.source}, row {published.label}")
            ours, theirs = [_figure(results[name]) for name in names], [published.figures[name] for name in names]
            print_table(["", *names], [["this run", *ours], ["published", *theirs]])
            for departure in published.departures:
                print(f"  * {departure}")


def print_evaluation(found: dict[str, Any], folder: Path) -> None:
    columns = found["class_names"], found["class_images"], found["class_accuracy"]
    rows = [[name, images, _figure(accuracy)] for name, images, accuracy in zip(*columns, strict=True) if images]
    print_table(["class", "images", "top-1"], rows)
    print(f"The model after task {found['task'] + 1} of {found['tasks']} (--task {found['task']}, counted from 0)")
    print(f"Scored on {found['scored_on']}.")
    figures = {"top-1": "accuracy", "top-5": "accuracy_top5", "nearest exemplar mean": "nearest_mean_accuracy"}
    print(", ".join(f"{name} {found[key]:.2f}" for name, key in figures.items() if found[key] is not None))
    print(f"Every prediction is in {found['predictions']}, and the confusion matrix in {folder / 'report.html'}")


def print_analysis(analysis: dict[str, Any], folder: Path) -> None:
    titles = {
        "task_accuracy": "final accuracy",
        "plasticity": "plasticity",
        "task_identity": "right task",
        "old_as_new": "old as new",
        "reference": "from scratch",
    }
    columns = {title: analysis[key] for key, title in titles.items() if analysis.get(key)}
    rows = [[task, *map(_figure, row)] for task, row in enumerate(zip(*columns.values(), strict=True), start=1)]
    print_table(["task", *columns], rows)
    print(f"fwt {_figure(analysis['fwt'])}")
    if refitted := analysis.get("representation"):
        print(f"For representation: bwt {_figure(refitted['bwt'])}, fwt {_figure(refitted['fwt'])}")
    for name, reason in analysis["skipped"].items():
        print(f"Not analysed: {name}. {reason}")
    print(f"The figures are in {folder / 'report.html'}")

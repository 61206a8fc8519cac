from harness.storage.folder import read_metrics, read_results


def assert_mirrored(run, folder):
    """W&B has every logged step and every evaluation exactly once, and the final metrics of `results.json`."""
    results, lines = read_results(folder), read_metrics(folder)
    steps = [row for row in run.history if "loss" in row]
    assert len(steps) == len(lines)
    assert [{key: row[key] for key in line} for row, line in zip(steps, lines, strict=True)] == lines
    evaluations = [row for row in run.history if "eval/accuracy" in row]
    assert [row["eval/accuracy"] for row in evaluations] == results["step_accuracy"]
    matrix = [[row[f"eval/task_{j}"] for j in range(i + 1)] for i, row in enumerate(evaluations)]
    assert matrix == results["accuracy_matrix"]
    [final] = [row for row in run.history if "avg" in row]
    for name in ("avg", "last", "avg_top5", "last_top5", "forgetting", "bwt", "params_millions"):
        assert run.summary[name] == final[name] == results[name]
    assert run.exit_code == 0

"""Sweep files, and what tests need to find and start their trials."""

import json
import shutil

import yaml

from harness.storage.folder import read_results

SECOND_RELEASE_LACKS = ("kept_rules", "train.frozen_precision", "train.classifier_views")
FIRST_RELEASE_LACKS = (*SECOND_RELEASE_LACKS, "train.min_steps")


def sweep_file(folder, parameters, **header):
    """Its trials are scored on the test set, so that they can be compared with plain tiny runs."""
    content = {"method": "grid", "metric": {"name": "avg", "goal": "maximize"}, **header}
    content["parameters"] = {"preset": {"value": "demo"}, "data.validation_per_class": {"value": 0}} | {
        key: {"values": values} for key, values in parameters.items()
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "sweep.yaml"


def trial(out, lambda1):
    [folder] = out.glob(f"lambda1-{lambda1}-*")
    return folder


def rescore(folder, accuracies):
    """Give a finished run these step accuracies."""
    figures = {"step_accuracy": accuracies, "avg": sum(accuracies) / len(accuracies), "last": accuracies[-1]}
    (folder / "results.json").write_text(json.dumps(read_results(folder) | figures))


def stand_in(run, trial, accuracies, lacking=(), **results):
    """Make a trial finished without training it, from a copy of a finished `run`. Its settings are `lacking` keys."""
    shutil.copytree(run, trial.folder, ignore=shutil.ignore_patterns("checkpoints", "report.html"))
    settings = trial.config.as_dict()
    for section, _, key in (key.rpartition(".") for key in lacking):
        del (settings[section] if section else settings)[key]
    (trial.folder / "config.yaml").write_text(yaml.safe_dump(settings))
    (trial.folder / "results.json").write_text(json.dumps(read_results(run) | {"settings": settings} | results))
    rescore(trial.folder, accuracies)


def hand_out(command, folder, monkeypatch):
    """Set what W&B's agent sets for the server's `command`."""
    file = folder / f"config-{command['run_id']}.yaml"
    file.write_text(yaml.safe_dump({"wandb_version": 1} | command["args"], sort_keys=False))
    variables = {"SWEEP_PARAM_PATH": file, "SWEEP_ID": "sweep1", "RUN_ID": command["run_id"], "PROJECT": "plain"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))

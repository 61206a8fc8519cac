"""What makes a documented `cil` command tiny. Run as a script, this is the `cil` that SLURM and W&B's agent find."""

import re
import sys

SETTINGS = {
    "protocol.classes": 6,
    "protocol.base": 2,
    "protocol.increment": 2,
    "protocol.memory": 12,
    "data.train_per_class": 3,
    "data.test_per_class": 2,
    "data.image_size": 28,
    "model.width": 4,
    "train.epochs": 1,
    "train.min_steps": 0,
    "train.lr": 0.002,
    "engine.device": "cpu",
}
WORDS = [f"{key}={value}" for key, value in SETTINGS.items()]
# What is added to each command. A later key or option wins, and an unknown one before it is still refused.
ADDED = {
    "demo": WORDS,
    "run": WORDS,
    "submit": WORDS,
    "doctor": WORDS,
    "sweep": [*WORDS, "--count=1"],
    "analyze": ["--epochs=1"],
    **{command: [] for command in ("list", "status", "eval", "predict", "export", "report", "pack", "sync")},
}
# The test's cluster has two nodes of two cores, and other partitions than a guide's site.
ON_THE_CLUSTER = ["--partition=scavenger", "--cpus-per-task=1", "--mem=1G"]


def has(arguments, *options):
    return any(argument.partition("=")[0] in options for argument in arguments)


def shrunk_file(text):
    return re.sub(r"budget_tflop: \[.*", "budget_tflop: [0.001, 0.002]", text)


def shrunk(arguments):
    command = arguments[0]
    assert command in ADDED, f"tests/docs/tiny.py does not know how to make `cil {command}` tiny"
    added = [*ADDED[command], *["--nproc=2"] * has(arguments, "--nproc")]
    if has(arguments, "fair.yaml"):  # it tunes the rate, and protocol.memory would replace its budget
        added = [word for word in added if not word.startswith("train.lr=")]
        added += ["protocol.budget_mb=0.3", "protocol.order=der-1"]
    if command == "submit" or has(arguments, "--slurm", "--cluster", "--nodes", "--partition"):
        added += [*ON_THE_CLUSTER, "--gpus-per-node=0", "--wait", *["--nodes=2"] * has(arguments, "--nodes")]
    return [*arguments, *added]


if __name__ == "__main__":
    from launchers.cli import main

    sys.argv[1:] = shrunk(sys.argv[1:])
    main()

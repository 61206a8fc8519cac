"""Copy what is reused into the new run's folder, as if that run had written it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from harness.config.advice import stranded_milestones
from harness.reuse.choice import Choice
from harness.storage.checkpoints import Checkpoint, Checkpoints
from harness.storage.entries import Damaged, Entry, finals, frozen_files, verified
from sharding.files.atomic import atomically, reading, write_atomically, writing


def copy_reused(choice: Choice, out: Path, start: Mapping[str, Any]) -> None:
    """Copy the checkpoints and the log. The former appear at once, so a kill leaves all of them or none."""
    assert choice.entry is not None
    log = choice.old.folder / "metrics.jsonl"
    with writing(out / "checkpoints"), atomically(out / "checkpoints") as folder:
        store, before = Checkpoints(folder, start), None
        for task, entry in sorted(finals(choice.entry.path.parent).items()):
            if task < choice.entry.task:
                before = None
                with suppress(Damaged):  # the run goes on without an earlier task's model, as the old one would
                    before = _read(choice, entry, folder)
                    store.add(task, True, before)
        last = _read(choice, choice.entry, folder)
        if choice.rewinds:
            _rewind(last, before, choice)
        store.add(choice.entry.task, choice.entry.final and not choice.rewinds, last)
        with reading(log):
            logged = log.read_bytes() if log.exists() else b""
        write_atomically(out / log.name, logged[: last.progress["metrics_bytes"]])


def _read(choice: Choice, entry: Entry, folder: Path) -> Checkpoint:
    """The entry as the new run has it. Its frozen files are copied into `folder`."""
    checkpoint = Checkpoints.load_own(entry)
    folder.mkdir(exist_ok=True)
    for path in frozen_files(entry).values():
        if not (folder / path.name).exists():
            write_atomically(folder / path.name, verified(path))
    progress, outdated = checkpoint.progress, list(stranded_milestones(choice.old.config))
    progress["reused_steps"] = progress["earlier_steps"] + progress["stage_steps"]
    progress["warnings"] = [warning for warning in progress.get("warnings", []) if warning not in outdated]
    if grown := choice.grown:
        progress["warnings"] += grown.warnings
        memory = [grown.new_ids[sample] for sample in checkpoint.extras["memory"].tolist()]
        checkpoint.extras["memory"] = torch.tensor(memory, dtype=torch.int64)
    return checkpoint


def _rewind(final: Checkpoint, before: Checkpoint | None, choice: Choice) -> None:
    """From the end of a task to the start of its herding, where the memory is still that of the task `before`."""
    task, phase = choice.reaches
    if task and before is None:
        raise Damaged(f"The checkpoint of task {task} in {choice.old.folder} is missing or damaged.")
    final.extras = before.extras if before else {"memory": torch.empty(0, dtype=torch.int64)}
    final.progress |= {"task": task, "phase": phase, "evaluations": final.progress["evaluations"][:task]}
    final.progress["marks"] = before.progress.get("marks", {}) if before else {}
    for activity in ("herding", "evaluation"):
        final.progress["seconds"][activity] = before.progress["seconds"].get(activity, 0.0) if before else 0.0

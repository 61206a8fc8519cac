"""Hand checked runs to SLURM."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import harness
from harness.config import Config
from harness.config.files import CONFIGS
from harness.config.own_code import as_copied, code_of, read_again
from harness.config.plugins import plugin_files
from harness.reuse.earlier import check_source
from harness.storage.folder import check_may_overwrite, finished_results, for_folder, has_begun
from harness.storage.writer import claim
from harness.version import PACKAGES
from launchers.preflight import Preflight
from launchers.slurm.batch import Batch, results_mark
from launchers.slurm.follow import follow
from launchers.slurm.gpus import TOTAL
from launchers.slurm.jobs import JOB, Job, Queue, log_file
from launchers.slurm.resources import Resources
from launchers.slurm.submitit_adapter import Executor, require_slurm
from launchers.summaries import print_results
from sharding.errors import InputError
from sharding.files.atomic import atomically, remove, write_atomically, writing
from sharding.files.lock import live_holder

log = logging.getLogger(__name__)


def occupant(folder: Path, queue: Queue) -> str | None:
    """The job or process that has this run in hand, in words."""
    if job := queue.live_job(folder):
        return f"job {job}, which is {queue.state(job)}"
    return live_holder(folder)


@contextmanager
def submitting(out: Path) -> Iterator[None]:
    """Keep other commands from queueing a run in `out` meanwhile. A refusal leaves no folder that was not there."""
    require_slurm()
    made = [folder for folder in (out / "slurm", out / "code", out, *out.parents) if not folder.exists()]
    try:
        with claim(out / "slurm"):
            yield
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


@dataclass(frozen=True)
class Snapshot:
    """A job's own copy of the code, so that later edits do not change it while it waits or restarts."""

    folder: Path  # named by its content, so a job never sees it change and an unchanged tree is copied once
    files: dict[Path, bytes]

    def write(self) -> None:
        if self.folder.exists():
            return
        with writing(self.folder), atomically(self.folder) as partial:
            for name, content in self.files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)


def take_snapshot(out: Path, configs: Iterable[Config]) -> Snapshot:
    """The packages as they are now, and the users' files that `configs` name. Nothing is written yet."""
    root = CONFIGS.parent
    paths = (path for package in PACKAGES for path in (root / package).rglob("[!.]*") if path.is_file())
    files = {path.relative_to(root): path.read_bytes() for path in paths if path.parent.name != "__pycache__"}
    for file in {file for config in configs for file in plugin_files(config)}:
        read_again(file)
        files |= {"plugins" / name: source for name, source in as_copied(file, code_of(file)).items()}
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(f"{name}\0".encode() + files[name])
    return Snapshot(out / "code" / digest.hexdigest()[:12], files)


def _placed(config: Config, resources: Resources) -> Config:
    """`config` with the job's device, so that a job whose GPUs are unusable does not train on the CPU."""
    if config.engine.device != "auto" or resources.gpu.per_node is None:
        return config
    return config.changed("engine", device="cuda" if resources.gpu.per_node else "cpu")


class Submission:
    """One run in `out` itself, or a sweep's runs in folders under it, as a job array."""

    def __init__(self, out: Path, runs: Mapping[Path, Config], resources: Resources, parallel: int = 1) -> None:
        if resources.gpu.per_node == 0 and any(config.engine.device == "cuda" for config in runs.values()):
            raise InputError("engine.device=cuda needs GPUs, and the job asks for 0. Change one of them.")
        self.out, self.runs, self.resources = out, runs, resources
        self.snapshot = take_snapshot(out, runs.values())
        self.executor = Executor(out, self.snapshot.folder, resources, len(runs), parallel)

    def queue(self, source: Path | None = None, replaces: str | None = None) -> list[Job]:
        """Queue the runs, inside `submitting`. A run starts from `source`, and a trial from its sweep's other runs."""
        resources = self.resources
        own = [self.snapshot.folder, *(path for run in self.runs for path in (run, run / "slurm" / "config.yaml"))]
        new = [path for path in own if not path.exists()]
        try:
            self.snapshot.write()
            for folder, config in self.runs.items():
                with writing(folder):
                    (folder / "slurm").mkdir(parents=True, exist_ok=True)
                write_atomically(folder / "slurm" / "config.yaml", _placed(config, resources).as_yaml().encode())
            sweep = None if self.out in self.runs else self.out
            batches = [Batch(run, Path.cwd(), resources, sweep, source or sweep, replaces) for run in self.runs]
            jobs = self.executor.queue(batches)
        except InputError:
            for path in new:
                remove(path)
            raise
        for folder, job in zip(self.runs, jobs, strict=True):
            JOB.write(folder, asdict(job))
        if resources.gpu.per_node and not resources.cpus_per_task and "cpus-per-gpu" not in resources.directives():
            log.warning("Without --cpus-per-task many sites give each GPU one core, too few to decode JPEGs.")
        if resources.gpu.ways == {TOTAL} and resources.nodes > 1 and resources.ranks_per_node > 1:
            log.warning(
                "With --gpus alone, SLURM may give the nodes unequal shares, and the job then fails. "
                "Add --gpus-per-node or --gpus-per-task 1 if your site allows it."
            )
        return jobs


def submit_run(
    config: Config,
    out: Path,
    resources: Resources,
    preflight: Preflight,
    wait: bool,
    source: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Check one run and queue it. A dry run prints its script, and a finished run its results."""
    overwrite = overwrite and check_may_overwrite(out)
    if overwrite:
        preflight.check(config, Path(os.devnull, "out"))
    else:
        config = for_folder(out, config)
        if not preflight.dry_run and finished_results(out):
            print_results(config, harness.run(config, out), out)
            return
        preflight.check(config, out)
    if source and (overwrite or not has_begun(out)):
        check_source(source, out)
    submission = Submission(out, {out: config}, resources)
    if preflight.dry_run:
        print(submission.executor.script(), end="")
        return
    with submitting(out):
        if holder := occupant(out, Queue()):
            raise InputError(f"{out} is in use by {holder}. Wait for it, stop it, or choose another --out.")
        replaces = results_mark(out) if overwrite else None
        [job] = submission.queue(source, replaces)
    print(f"Submitted job {job}. Its log is {log_file(out, job.id)}", flush=True)
    if wait:
        follow(out, job, replaces)

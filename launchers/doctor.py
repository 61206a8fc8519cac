"""Check that this machine, or these ranks, can train: by doing a little of it."""

import io
import os
import platform
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

import harness
from harness.benchmark.data import checked_benchmark
from harness.config import Config, flatten, load_config
from harness.errors import Interrupted, RunError
from harness.experiment.forecast import forecast
from harness.training.cuda_graphs import engine_can_capture
from harness.training.distributed import Runtime, start_runtime
from harness.training.fast_paths import COMPILE, CUDA_GRAPHS
from launchers.processes.exits import FAILED, is_first_rank
from sharding.collectives import gather_objects
from sharding.errors import InputError

MESSAGE_VALUES = 1 << 22
# Two tasks, so that a frozen extractor runs too.
TRIAL = {"protocol.classes": 4, "data.test_per_class": 4, "model.width": 8, "train.epochs": 1, "train.min_steps": 0}
CAPTURE_SECONDS = 120
KEEP_COLLECTIVES_OUT = "Leave engine.capture_collectives=false."


def _versions() -> str:
    names = ("torch", "torchvision", "deepspeed")
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    return f"cil-harness {harness.__version__}, Python {platform.python_version()}, {packages}"


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code (sm_80) runs on later GPUs of the same generation, and PTX (compute_80) on any later GPU."""
    for kind, _, number in (name.rstrip("af").partition("_") for name in architectures):
        built = divmod(int(number), 10) if number.isdecimal() else None
        if built is None or (built <= capability and (kind == "compute" or built[0] == capability[0])):
            return True
    return False


def _device(runtime: Runtime) -> str:
    hardware = runtime.hardware()
    if runtime.device.type != "cuda":
        if shutil.which("nvidia-smi") and not torch.cuda.is_available():
            why = f"it is built for CUDA {torch.version.cuda}" if torch.version.cuda else "it is a CPU build"
            return f"{hardware['name']}. An NVIDIA driver is installed, but PyTorch sees no GPU ({why})"
        return f"{hardware['name']}, {hardware['threads']} thread(s), {runtime.precision}"
    card = torch.cuda.get_device_properties(runtime.device)
    if not has_kernels((card.major, card.minor), torch.cuda.get_arch_list()):
        raise RunError(f"This PyTorch has no kernels for the {card.name}. Install a build for an older CUDA.")
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {runtime.precision}"


def _collectives(runtime: Runtime) -> str:
    ranks, seconds = runtime.world_size, 0.0
    for _ in range(2):  # the first also connects
        values = torch.full((MESSAGE_VALUES,), runtime.rank + 1.0, device=runtime.device)
        began = time.perf_counter()
        dist.all_reduce(values)
        runtime.synchronize()
        seconds = time.perf_counter() - began
        if not (values == ranks * (ranks + 1) / 2).all():
            raise RunError("An all-reduce gave a wrong sum. Ask the site about its interconnect.")
    if ranks == 1:
        return f"{dist.get_backend()}, 1 rank. Add --nproc, or start it with srun, to try more"
    return f"{dist.get_backend()}, {ranks} ranks sum 16 MiB in {1000 * seconds:.1f} ms"


def _trial(config: Config, runtime: Runtime, capture_collectives: bool = False) -> dict[str, Any]:
    """A tiny run with the user's engine keys, whose batches divide evenly among the ranks, so that it is compiled."""
    settings = flatten(config.as_dict())
    own = {key: value for key, value in settings.items() if key.startswith(("engine.", "train.precision"))}
    own |= {"engine.capture_collectives": capture_collectives, "train.batch_size": 4 * runtime.world_size}
    own["data.train_per_class"] = 4 * runtime.world_size
    with tempfile.TemporaryDirectory(prefix="cil-doctor-") as folder, redirect_stderr(io.StringIO()):
        return harness.run(load_config("demo", TRIAL | own), folder)


def _training(config: Config, runtime: Runtime) -> str:
    results = _trial(config, runtime)
    runtime.fast_paths.dropped |= results["dropped_fast_paths"]
    return f"{results['steps']} steps through DeepSpeed at ZeRO stage {results['zero_stage']}"


def _fast_path(runtime: Runtime, path: str) -> str:
    if path in runtime.fast_paths.dropped:
        raise RunError(f"Runs go on without this, more slowly. {runtime.fast_paths.dropped[path]}")
    return "agrees with the plain step"


def _captured_collectives(config: Config, runtime: Runtime) -> str:
    if reason := _trial(config, runtime, capture_collectives=True)["dropped_fast_paths"].get(CUDA_GRAPHS):
        raise RunError(f"{KEEP_COLLECTIVES_OUT} {reason}")
    return "agrees with the plain step. Set engine.capture_collectives=true, and a step is one launch"


def _data(config: Config) -> str:
    benchmark = checked_benchmark(config)
    expected, dataset = forecast(config, benchmark), benchmark.dataset
    return (
        f"{dataset.details.get('format')}, {len(dataset.class_names)} classes, {len(dataset.labels['train']):,} "
        f"training images; {len(benchmark.tasks)} tasks, {expected.steps:,} steps"
    )


def _slurm() -> str:
    from launchers.slurm.jobs import slurm_output
    from launchers.slurm.submitit_adapter import require_slurm

    require_slurm()
    return f"{slurm_output('sbatch', '--version')}, submitit {metadata.version('submitit')}"


def _ffcv() -> str:
    from sharding.packs import beton

    beton.adapter()
    return metadata.version("ffcv")


class Examination:
    """Every rank makes every check, and rank 0 prints what they found."""

    def __init__(self) -> None:
        self.runtime: Runtime | None = None
        self.failed: list[str] = []

    def check(self, name: str, probe: Callable[[], str], optional: bool = False) -> bool:
        try:
            verdict, text = "ok", probe()
        except Interrupted:
            raise
        except Exception as error:
            verdict = "absent" if optional else "FAILED"
            text = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        found = gather_objects((verdict, text), self.runtime.host_group) if self.runtime else [(verdict, text)]
        passed = all(verdict == "ok" for verdict, _ in found)
        if is_first_rank():
            outcomes = list(dict.fromkeys(found if name == "device" or not passed else found[:1]))
            for verdict, text in outcomes:
                ranks = ", ".join(str(rank) for rank, own in enumerate(found) if own == (verdict, text))
                _print(verdict, name, text if len(outcomes) == 1 else f"{text} (rank {ranks})")
        if not passed and not optional:
            self.failed.append(name)
        return passed

    @contextmanager
    def time_limit(self, name: str, optional: bool) -> Iterator[None]:
        """A rank that hangs inside NCCL cannot be interrupted. So another thread reports it, and ends the process."""

        def give_up() -> None:
            if is_first_rank():
                _print("absent" if optional else "FAILED", name, f"It hung for {seconds} s. {KEEP_COLLECTIVES_OUT}")
            os._exit(0 if optional and not self.failed else FAILED)

        seconds = CAPTURE_SECONDS if is_first_rank() else CAPTURE_SECONDS + 2  # rank 0 speaks first
        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _print(verdict: str, name: str, text: str) -> None:
    print(f"{verdict:<8}{name:<13}{text}", flush=True)


def examine(config: Config) -> None:
    examination = Examination()
    check = examination.check
    check("versions", _versions)
    runtime = examination.runtime = start_runtime(config)
    trains = (
        check("device", lambda: _device(runtime))
        and check("collectives", lambda: _collectives(runtime))
        and check("training", lambda: _training(config, runtime))
    )
    if trains and COMPILE in runtime.fast_paths.asked:
        check("compilation", lambda: _fast_path(runtime, COMPILE), optional=True)
    if trains and CUDA_GRAPHS in runtime.fast_paths.asked:
        check("CUDA graphs", lambda: _fast_path(runtime, CUDA_GRAPHS), optional=True)
    if config.data.path:
        check("data", lambda: _data(config))
    check("SLURM", _slurm, optional=True)
    check("WebDataset", lambda: metadata.version("webdataset"), optional=True)
    check("FFCV", _ffcv, optional=True)
    check("W&B", lambda: metadata.version("wandb"), optional=True)
    if trains and runtime.world_size > 1 and engine_can_capture(config, runtime):  # last, as it may not return
        optional = not config.engine.capture_collectives
        with examination.time_limit("NCCL graphs", optional):
            check("NCCL graphs", lambda: _captured_collectives(config, runtime), optional)
    if examination.failed:
        error = RunError(f"These checks failed: {', '.join(examination.failed)}.")
        error.on_every_rank = True  # type: ignore[attr-defined]
        raise error

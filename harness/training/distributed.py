"""Where this process runs, how it joins the other ranks, and how they agree on stops, saves and errors."""

import atexit
import ctypes
import functools
import gc
import itertools
import math
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from harness import signals
from harness.config import Config
from harness.errors import Interrupted, RunError
from harness.training.fast_paths import COMPILE, CUDA_GRAPHS, FastPaths, Paths
from sharding.collectives import gather_objects
from sharding.errors import InputError
from sharding.loaders.threads import usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAUNCH_BOUND_PIXELS = 512 * 64 * 64  # on a rank; below about this, launching kernels takes longer than running them
_host_groups: dict[Any, Any] = {}  # by world group
T = TypeVar("T")
Save = Callable[[], None]  # writes a checkpoint of the present moment; all ranks call it
VOTE_SECONDS = 0.25
MOST_STEPS_PER_VOTE = 16
WAITS_IN_SILENCE = 20


@dataclass(frozen=True)
class Runtime:
    """This process: its rank, device, precision and fast paths."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    precision: str
    tuned: bool
    fast_paths: FastPaths
    launch_bound: bool  # so the frozen work of a step that is not captured whole is worth a CUDA graph
    workers: int
    host_group: "dist.ProcessGroup | None"  # gloo, for messages that should not wait for a GPU

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def compiled(self) -> bool:
        return COMPILE in self.fast_paths.open

    @property
    def piecewise_paths(self) -> Paths:
        return self.fast_paths.open if self.launch_bound else self.fast_paths.open - {CUDA_GRAPHS}

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def hardware(self) -> dict[str, object]:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if cuda else torch.cpu.get_capabilities().get("cpu_name")
        return {"device": self.device.type, "name": name or platform.machine(), "threads": torch.get_num_threads()}


def seed_torch(key: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


@functools.cache
def _claim_cores(device: torch.device, local_rank: int) -> int:
    """Give this rank its share of the machine's cores, unless the user has set a thread count. Returns that share."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, usable_cores() // ranks)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1 if device.type == "cuda" else min(share, psutil.cpu_count(logical=False) or share))
        # Kept apart, a rank's gloo threads never queue behind another rank's arithmetic.
        if device.type == "cpu" and sys.platform == "linux" and 1 < ranks <= usable_cores() == os.cpu_count():
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[local_rank * share :][:share])
    return share


def choose_precision(asked: str, capability: tuple[int, int] | None) -> str:
    """`capability` is the GPU's, or None on a CPU. GPUs before Ampere only emulate bf16."""
    if capability is None:
        return "fp32" if asked == "auto" else asked
    native_bf16 = capability >= (8, 0)
    if asked == "auto":
        return "bf16" if native_bf16 else "fp16"
    if asked == "bf16" and not native_bf16:
        raise InputError("This GPU has no native bf16. Use train.precision=fp16, or auto.")
    return asked


def _device(asked: str, local_rank: int) -> torch.device:
    """This rank's device. It may see all of its machine's GPUs, or only those that SLURM has bound to it."""
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.device_count():
        raise InputError("engine.device=cuda needs a GPU, but PyTorch sees none. `cil doctor` may say why.")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _refuse_shared_gpus(device: torch.device, host_group: "dist.ProcessGroup | None") -> None:
    gpus = gather_objects(str(torch.cuda.get_device_properties(device).uuid), host_group)
    if len(set(gpus)) < len(gpus):
        error = InputError(
            f"{len(gpus)} processes need a GPU each, but between them PyTorch sees {len(set(gpus))}. "
            "Start fewer processes, or add engine.device=cpu."
        )
        error.on_every_rank = True  # type: ignore[attr-defined]
        raise error


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed tensor to the kernel, since every step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def start_runtime(config: Config) -> Runtime:
    """Choose the device and the precision, and join the other ranks if `torchrun`'s variables name any."""
    engine = config.engine
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    device = _device(engine.device, local_rank)
    cuda = device.type == "cuda"
    precision = choose_precision(config.train.precision, torch.cuda.get_device_capability(device) if cuda else None)
    cores = _claim_cores(device, local_rank)
    if engine.tuned:
        torch.backends.cudnn.benchmark = True
        keep_freed_memory()
    host_group = join_ranks(device, timedelta(seconds=engine.timeout_seconds))
    if cuda:
        _refuse_shared_gpus(device, host_group)

    asked = {
        COMPILE: cuda if engine.compile is None else engine.compile,
        CUDA_GRAPHS: cuda and engine.cuda_graphs is not False,
    }
    spare_cores = max(1, cores - 1) if cuda else cores  # one core launches the kernels
    pixels = 2 * config.train.batch_size * config.data.image_size**2 // dist.get_world_size()
    paths = frozenset(path for path in asked if asked[path] and engine.tuned)
    return Runtime(
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        local_rank=local_rank,
        device=device,
        precision=precision,
        tuned=engine.tuned,
        fast_paths=FastPaths(paths, device, precision, host_group),
        launch_bound=engine.cuda_graphs or pixels <= LAUNCH_BOUND_PIXELS,
        workers=spare_cores if config.data.workers is None else config.data.workers,
        host_group=host_group,
    )


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started here do not preempt the one that wakes them.

    gloo's socket thread otherwise does, and then spins on a lock that the preempted thread holds. With a rank on every
    core, that makes a small all-reduce several times slower.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _address_towards(host: str) -> str:
    """This machine's own address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _name_is_reachable() -> bool:
    try:
        return not ip_address(_address_towards(socket.gethostname())).is_loopback
    except OSError:
        return False


def _choose_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Give gloo the interface that leads to the first node, or on that node, the one that leads to another.

    It otherwise listens at the address of the machine's name. Debian makes that 127.0.1.1, which no other node reaches.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"cil/address/{rank}", own)
    if "GLOO_SOCKET_IFNAME" in os.environ or _name_is_reachable():
        return
    everyone = [store.get(f"cil/address/{other}").decode() for other in range(world_size)]
    remote = [address for address in everyone if not ip_address(address).is_loopback]
    if remote and ip_address(own).is_loopback:
        own = _address_towards(remote[0])
    for interface, addresses in psutil.net_if_addrs().items():
        if remote and own in (entry.address for entry in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


@_polite_threads()
def join_ranks(device: torch.device, timeout: timedelta) -> "dist.ProcessGroup | None":
    """Join the world group. With several ranks, return a second group, on gloo. Later runs in the process share both.

    So there is one NCCL communicator. PyTorch documents two at once as unsafe.
    """
    if not dist.is_initialized():
        store: dist.Store = dist.HashStore()  # one rank needs a group too, or DeepSpeed would go looking for MPI
        rank, world_size = 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore("default_pg", store)  # torchrun's agent keeps keys of its own in it
            _choose_interface(store, rank, world_size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(_leave)
    if dist.get_world_size() > 1 and dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
    return _host_groups.get(dist.group.WORLD)


def _leave() -> None:
    """Close the groups at exit.

    A gloo thread takes the GIL to let go of its last tensors, and aborts the process if Python is shutting down by
    then (pytorch/pytorch#179291). A group waits for its threads only when the last reference to it goes.
    """
    if hasattr(sys, "last_value"):  # set by an exception that nothing caught
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    if _host_groups:
        _host_groups.clear()
        gc.collect()


@contextmanager
def failure_leaves_at_once() -> Iterator[None]:
    """After an error on this rank alone, exit without closing the groups.

    NCCL's orderly shutdown waits for the other ranks. They are in a collective that this one will never join.
    """
    try:
        yield
    except BaseException as error:
        if not getattr(error, "on_every_rank", False):
            atexit.unregister(_leave)
        raise


class Control:
    """Lets the ranks vote on stopping and saving, about four times a second or after each slower step."""

    def __init__(self, runtime: Runtime, every_seconds: float = math.inf, save: Save = lambda: None) -> None:
        self.runtime, self.every_seconds, self.save = runtime, every_seconds, save
        self.saved_at = self.voted_at = time.monotonic()
        self.steps_since_vote, self.steps_per_vote = 0, 1

    def after_step(self) -> None:
        """Every rank calls this after every training step. It may save, and may raise `Interrupted`."""
        self.steps_since_vote += 1
        if self.steps_since_vote >= self.steps_per_vote:
            self._vote(busy=False, may_save=True)

    def each(self, items: Iterable[T]) -> Iterator[T]:
        """This rank's share of some work, with votes in between. Shares may differ; it ends when all are done."""
        for item in items:
            yield item
            if self.runtime.world_size == 1 or time.monotonic() - self.voted_at >= VOTE_SECONDS:
                self._vote(busy=True)
        while self._vote(busy=False):
            pass

    def wait_for(self, work: Callable[[], T], doing: str = "reading the data") -> T:
        """Run slow `work` in a thread, so that a signal is still answered and no rank's wait counts as a timeout."""
        future: Future[T] = Future()

        def target() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=target, daemon=True).start()
        unfinished = itertools.takewhile(lambda _: wait([future], VOTE_SECONDS).not_done, itertools.count())
        for waits in self.each(unfinished):
            if waits == WAITS_IN_SILENCE and self.runtime.rank == 0:
                print(f"{doing} ...", file=sys.stderr)
        with self.together():
            return future.result()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block is refused or fails on any rank, it does so on all. It must hold no collective."""
        failure: Exception | None = None
        try:
            yield
        except (InputError, RunError) as error:
            failure = error
        failures = [found for found in gather_objects(failure, self.runtime.host_group) if found is not None]
        if failures:
            failures[0].on_every_rank = True  # type: ignore[attr-defined]
            raise failures[0]

    def _vote(self, busy: bool, may_save: bool = False) -> bool:
        now = time.monotonic()
        due = may_save and now - self.saved_at >= self.every_seconds
        step_seconds = (now - self.voted_at) / self.steps_since_vote if self.steps_since_vote else VOTE_SECONDS
        stop = signals.stop_requested()
        if self.runtime.world_size > 1:
            votes = torch.tensor([stop, due, busy, step_seconds])
            dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.runtime.host_group)
            stop, due, busy, step_seconds = votes.tolist()
            self.steps_per_vote = int(min(MOST_STEPS_PER_VOTE, min(VOTE_SECONDS, self.every_seconds) / step_seconds))
        if stop or due:
            self.save()
            self.saved_at = time.monotonic()
        if stop:
            raise Interrupted("Stopped with a checkpoint saved. Run the same command to continue.")
        self.steps_since_vote, self.voted_at = 0, time.monotonic()
        return bool(busy)

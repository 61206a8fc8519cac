"""Recording GPU work once as a CUDA graph, to replay it with one launch; and running work on a second stream.

The rules are PyTorch's (docs.pytorch.org/docs/stable/notes/cuda.html#cuda-graphs) and, where the function has
collectives, NCCL's (docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/cudagraph.html).
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from harness.config import Config
from harness.methods import Stage
from harness.training.distributed import Runtime
from harness.training.fast_paths import CUDA_GRAPHS, BrokenCapture

T = TypeVar("T")
WARM_UPS = 2
# The side streams. Graphs of one stream share its cuBLAS workspace, so those that replay at once need different ones.
RECORDING, LOOK_AHEAD = "recording", "look-ahead"


def engine_can_capture(config: Config, runtime: Runtime) -> bool:
    """Whether an update can be recorded. ZeRO 1 and 2 and fp16 wait for the device, to learn of any overflow."""
    return CUDA_GRAPHS in runtime.fast_paths.open and config.engine.zero_stage == 0 and runtime.precision != "fp16"


def can_capture(stage: Stage, config: Config, runtime: Runtime) -> bool:
    """Whether each of the stage's steps can be one graph."""
    return (
        stage.capturable
        and not stage.transform
        and engine_can_capture(config, runtime)
        and ":" not in config.model.backbone  # a user's own may read values on the host
        and not stage.schedule.has_own_optimizer
        and (runtime.world_size == 1 or config.engine.capture_collectives)
    )


@functools.cache
def _side_stream(device: torch.device, name: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def on_side_stream(work: Callable[[], T], device: torch.device, name: str = LOOK_AHEAD) -> Iterator[T]:
    """Run `work` beside the block, and yield its result, which is ready on the main stream only after the block.

    The side stream first waits for the main one, so it cannot reuse memory that earlier work is still reading.
    """
    main, side = torch.cuda.current_stream(), _side_stream(device, name)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            result = work()
        yield result
    finally:
        main.wait_stream(side)


@contextmanager
def _waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Graph(Generic[T]):
    """A function of some tensors. Call `warm_up`, then `record`, and then the graph itself."""

    def __init__(
        self,
        work: Callable[[dict[str, Tensor]], T],
        example: Mapping[str, Tensor],
        device: torch.device,
        stream: str = RECORDING,
    ) -> None:
        self.work, self.device, self.stream, self.graph = work, device, stream, torch.cuda.CUDAGraph()
        # PyTorch: every replay reads and writes the same addresses, so new inputs are copied into these.
        self.inputs = {name: tensor.to(device, non_blocking=True, copy=True) for name, tensor in example.items()}

    def warm_up(self) -> None:
        """Run the work on a side stream, as PyTorch asks, since compiling and cuDNN's search cannot be recorded.

        Nor can a wait for the device. One more run looks for it, since it would break the recording and end the run.
        """

        def runs() -> None:
            for _ in range(WARM_UPS):
                self.work(self.inputs)
            with _waits_refused():
                self.work(self.inputs)

        with on_side_stream(runs, self.device, self.stream):
            pass

    def record(self, pool: Any = None) -> None:
        """Record the work, which runs nothing on the device.

        PyTorch: graphs may share a memory `pool` if they were recorded on one stream, never run at once, and do not
        read each other's outputs.
        """
        stream, failure = _side_stream(self.device, self.stream), None
        try:
            # In the default mode, a loader's thread that pins memory meanwhile would break the recording.
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                try:
                    self.output = self.work(self.inputs)
                except Exception as error:  # harmless, if the recording can still be ended
                    failure = error
        except Exception as error:
            raise BrokenCapture(failure or error) from error
        if failure:
            raise failure

    def __call__(self, tensors: Mapping[str, Tensor]) -> T:
        """Replay it on these inputs. The next replay of any graph in the pool overwrites the output."""
        for name, tensor in tensors.items():
            self.inputs[name].copy_(tensor, non_blocking=True)
        self.graph.replay()
        return self.output

    def close(self) -> None:
        """Free the graph. NCCL cannot shut down while one that holds its collectives exists."""
        self.graph.reset()

"""CUDA graphs. Recording changes no memory, and a replay runs the recorded kernels on the recorded addresses."""

import itertools
import weakref
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu import rules
from tests.simulated_gpu.device import tensors_in
from tests.simulated_gpu.memory import allocation_of
from tests.simulated_gpu.state import gpu

captures = itertools.count()
with_collectives = weakref.WeakSet()  # the graphs that NCCL would wait for at its shutdown


class CUDAGraph:
    def __init__(self):
        self.launches = []  # (kernel, args, kwargs, output)
        self.own = set()  # the addresses of what was allocated while recording
        self.borrowed = {}  # address -> (a weak reference to its allocation, its host storage, a copy of its bytes)
        self.number = None
        self.invalidated = False  # by an operation that the driver does not permit in a capture

    def add(self, kernel, call):
        """We run the kernel to learn its output's shape. `finish` undoes what it wrote."""
        self._borrow(call)
        output = kernel(*call.args, **call.kwargs)
        self.launches.append((kernel, call.args, call.kwargs, output))
        return output

    def add_collective(self, operation, call):
        """Nothing is sent yet, so a rank can fail to record without leaving the others waiting."""

        def send(*args, **kwargs):
            output = operation(*args, **kwargs)
            dist.Work.unbox(output[-1] if isinstance(output, tuple) else output).wait()

        self._borrow(call)
        self.launches.append((send, call.args, call.kwargs, None))
        with_collectives.add(self)
        done = torch.futures.Future()
        done.set_result(call.args[0])
        return call.args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()

    def owns(self, tensors):
        self.own |= {allocation_of(tensor).host_storage.data_ptr() for tensor in tensors if tensor.is_cuda}

    def _borrow(self, call):
        for allocation in (allocation_of(tensor) for tensor in call.originals.values() if tensor.is_cuda):
            storage = allocation.host_storage
            if storage.nbytes() and storage.data_ptr() not in self.own and storage.data_ptr() not in self.borrowed:
                self.borrowed[storage.data_ptr()] = weakref.ref(allocation), storage, storage.clone()

    def finish(self):
        with _disable_current_modes():
            for tensor in tensors_in([output for *_, output in self.launches]):
                if tensor.is_floating_point():
                    tensor.detach().fill_(torch.nan)  # no output means anything before the first replay
            for _, storage, before in self.borrowed.values():
                storage.copy_(before)
        self.number = next(captures)

    def replay(self):
        if self.number is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if any(allocation() is None for allocation, *_ in self.borrowed.values()):
            raise RuntimeError("CUDA error: an illegal memory access (the graph uses a tensor that has been freed)")
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False):
            if self in with_collectives:
                self._meet_the_other_ranks()
            for kernel, args, kwargs, recorded in self.launches:
                for old, new in zip(tensors_in(recorded), tensors_in(kernel(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.copy_(new)

    def _meet_the_other_ranks(self):
        numbers = [torch.tensor(0) for _ in range(dist.get_world_size())]
        dist.all_gather(numbers, torch.tensor(self.number))
        if any(number != self.number for number in numbers):
            raise RuntimeError("NCCL would hang: the ranks replay graphs of different captures")

    def reset(self):
        with_collectives.discard(self)
        self.__init__()


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    rules.wait("the start of a capture")
    gpu.recording = cuda_graph
    try:
        yield
    finally:
        gpu.recording = None
        if cuda_graph.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        cuda_graph.finish()

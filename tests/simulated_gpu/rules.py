"""What a real GPU refuses, and what makes the host wait for it. The messages begin as PyTorch's do."""

import torch

from tests.simulated_gpu.memory import is_pinned
from tests.simulated_gpu.state import gpu

# Their result, or its shape, is needed on the host.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKING_HOST_SCALARS = ("_foreach", "fill", "masked_fill", "where")  # besides the pointwise operations


def wait(reason):
    if gpu.recording:
        gpu.recording.invalidated = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({reason})")
    if gpu.sync_debug_mode in (2, "error"):
        raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")


def refuse_when_recording(action):
    """CUDA allows some of these, and the graph then replays them on host memory that has since been reused."""
    if gpu.recording:
        raise RuntimeError(f"Cannot {action} during CUDA graph capture")


def _mismatch(operation):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu in {operation}")


def check_operation(operation, name, args, kwargs, tensors, device):
    """For an operation that has a device tensor among its `tensors`, or makes one. `device` is its result's."""
    for found in (device, *(tensor.device for tensor in tensors)):
        if found.type == "cuda" and found.index != gpu.index:
            raise RuntimeError(f"{operation} uses {found}, but this rank's GPU is cuda:{gpu.index}")
    if name == "_to_copy":
        _check_copy(args[0], device, kwargs.get("non_blocking"))
    elif name == "copy_":
        _check_copy(args[1], args[0].device, args[2:] == (True,) or kwargs.get("non_blocking"))
    elif name in INDEXING and args[0].is_cuda:
        _check_indexing(operation, *args[1:3])
    elif name in WAITING or operation is torch.ops.aten.repeat_interleave.Tensor:
        wait(name)
    elif not name.endswith("_like") and not name.startswith("new_"):
        _check_one_device(operation, name, args, [tensor for tensor in tensors if not tensor.is_cuda])
    if name.startswith("_fused_"):
        _check_layouts(args)
    if kwargs.get("generator") is not None and kwargs["generator"].device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _check_copy(source, target_device, non_blocking):
    if source.device.type == target_device.type or not source.numel():
        return
    refuse_when_recording("copy between the host and the device")
    if not non_blocking or not (source.is_cuda or is_pinned(source)):
        wait(f"a copy from {source.device} to {target_device}")


def _check_indexing(operation, indices, values=None):
    if any(index is not None and (not index.is_cuda or index.dtype == torch.bool) for index in indices):
        wait("indexing by a mask, or by host values")
    if values is not None and not values.is_cuda and values.numel() > 1:
        raise _mismatch(operation)


def _check_one_device(operation, name, args, on_host):
    """A host tensor may stand for a number in some operations, if it has no dimensions and is only read."""
    takes_scalars = torch.Tag.pointwise in operation.tags or name.startswith(TAKING_HOST_SCALARS)
    for tensor in on_host:
        written = tensor is args[0] and operation._schema.arguments[0].is_write
        if written or tensor.dim() or not takes_scalars:
            raise _mismatch(operation)


def _check_layouts(args):
    """The fused optimisers walk a parameter, its gradient and its moments as flat memory."""
    lists = [tensors for tensors in args if isinstance(tensors, list) and tensors and tensors[0].dim()]
    for together in zip(*lists, strict=True):
        layouts = {(t.dtype, *(s for s, size in zip(t.stride(), t.shape, strict=True) if size > 1)) for t in together}
        if len(layouts) > 1:
            raise RuntimeError("params, grads, and their moments must have same dtype, device, and layout")


def check_nccl(operation, tensors, group):
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"No backend type associated with device type cpu ({operation})")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError(f"Tensors must be contiguous ({operation})")
    if group not in gpu.nccl_connected:
        refuse_when_recording("create an NCCL communicator")
    gpu.nccl_connected.add(group)

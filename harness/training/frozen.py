"""Running modules that no longer learn: no gradients, BatchNorm folded, low precision."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from harness.models.convnet import PooledConv
from harness.models.network import is_frozen
from harness.models.resnet import Block, ResNet
from harness.training.cuda_graphs import LOOK_AHEAD, RECORDING, Graph
from harness.training.distributed import Runtime
from harness.training.fast_paths import CUDA_GRAPHS, PLAIN, Paths, compile_extractors, kernels_of
from harness.training.int8 import LARGEST_ERROR, Int8Extractor

log = logging.getLogger(__name__)
Forward = Callable[[Tensor], Tensor]
CACHED_BYTES = 1 << 24


def _foldable(module: nn.Module) -> list[tuple[str, str]]:
    """Each convolution whose output goes to one BatchNorm and nowhere else, or to that of its `PooledConv`."""
    try:
        calls = [node for node in fx.Tracer().trace(module).nodes if node.op == "call_module"]
    except Exception:  # a network with data-dependent control flow computes the same unfolded
        return []
    once = {node: node.target for node in calls if sum(other.target == node.target for other in calls) == 1}
    pairs = [(once[node], once.get(next(iter(node.users)))) for node in once if len(node.users) == 1]
    pairs += [(f"{name}.0", f"{name}.2") for name, part in module.named_modules() if type(part) is PooledConv]
    return [
        (str(conv), str(norm))
        for conv, norm in pairs
        if norm is not None
        and type(module.get_submodule(str(conv))) is nn.Conv2d
        and type(layer := module.get_submodule(str(norm))) is nn.BatchNorm2d
        and layer.track_running_stats
    ]


def folded(module: nn.Module) -> nn.Module:
    """A copy for inference. It keeps its class, so all extractors share one compiled graph."""
    clone = copy.deepcopy(module).eval().requires_grad_(False)
    for conv, norm in _foldable(clone):
        clone.set_submodule(conv, fuse_conv_bn_eval(clone.get_submodule(conv), clone.get_submodule(norm)))  # type: ignore[type-var, arg-type]
        clone.set_submodule(norm, nn.Identity())
    return clone.to(memory_format=torch.channels_last)


def _loop(modules: Sequence[nn.Module]) -> Forward:
    return lambda images: torch.cat([module(images).float() for module in modules], dim=1)


def _in_pieces(forward: Forward, extractor: nn.Module, value_bytes: int = 4) -> Forward:
    """For a CPU: so few images at a time that a layer's output stays in the cache."""
    stem = next((layer for layer in extractor.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is None:
        return forward

    def in_pieces(images: Tensor) -> Tensor:
        values = stem.out_channels * images.shape[2] * images.shape[3] // (stem.stride[0] * stem.stride[1])
        return torch.cat([forward(piece) for piece in images.split(max(16, CACHED_BYTES // value_bytes // values))])

    return in_pieces


def _streams(modules: Sequence[nn.Module]) -> Forward:
    streams = [torch.cuda.Stream() for _ in modules]

    def forward(images: Tensor) -> Tensor:
        main, outputs = torch.cuda.current_stream(), []
        for module, stream in zip(modules, streams, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                outputs.append(module(images).float())
        for stream in streams:
            main.wait_stream(stream)
        return torch.cat(outputs, dim=1)

    return forward


def _grouped(modules: Sequence[nn.Module]) -> Forward:
    """All extractors as one network of grouped convolutions, or one after another if they differ."""
    if len({tuple((name, own.shape) for name, own in module.named_parameters()) for module in modules}) > 1:
        return _loop(modules)
    state = torch.func.stack_module_state(list(modules))
    dtype = next(modules[0].parameters()).dtype

    def forward(images: Tensor) -> Tensor:
        images = images.to(dtype)  # autocast does not reach inside vmap
        with kernels_of(PLAIN):
            stacked = torch.vmap(lambda *own: torch.func.functional_call(modules[0], own, images))(*state)
        return stacked.transpose(0, 1).flatten(1).float()

    return forward


class CudnnConv(nn.Module):
    """relu(conv(x) + skipped), in one of cuDNN's kernels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry: tuple[Any, Any, Any, int] = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, x: Tensor, skipped: Tensor | None = None) -> Tensor:
        x = x.to(self.weight.dtype)  # autocast does not know these operators
        if skipped is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, skipped.to(x.dtype), 1.0, self.bias, *self.geometry)


class FusedBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.first, self.second = CudnnConv(block.first[0]), CudnnConv(block.second[0])  # type: ignore[arg-type]
        self.shortcut, self.picks_pixels = block.shortcut, block.picks_pixels

    def forward(self, x: Tensor) -> Tensor:
        skipped = self.shortcut(x[:, :, ::2, ::2] if self.picks_pixels else x)
        return self.second(self.first(x), skipped)


def _is_folded(pair: nn.Module) -> bool:
    return [type(layer) for layer in pair.children()] == [nn.Conv2d, nn.Identity]


def _is_plain(block: nn.Module) -> TypeGuard[Block]:
    """A method may have changed a block, as UCIR takes the last ReLU out."""
    if type(block) is not Block or type(block.activation) is not nn.ReLU:
        return False
    return _is_folded(block.first) and _is_folded(block.second)


def fuse(module: nn.Module) -> None:
    """For `engine.frozen=cudnn`: let the ResNets in `module` use fused kernels. Their BatchNorm must be folded."""
    for resnet in [part for part in module.modules() if type(part) is ResNet]:
        if any(part._forward_hooks or part._forward_pre_hooks for part in resnet.modules()):
            continue
        stem = resnet.stem
        if _is_folded(stem[0]) and type(stem[1]) is nn.ReLU:
            stem[0], stem[1] = CudnnConv(stem[0][0]), nn.Identity()  # type: ignore[index]
        for stage in resnet.stages:
            for name, block in list(stage.named_children()):
                if _is_plain(block):
                    stage.set_submodule(name, FusedBlock(block))


class Extract:
    """Images [n, 3, S, S] -> float32 [n, k * d], by the fast `paths`, which are built for one shape."""

    def __init__(self, forward: Forward, runtime: Runtime, stream: str = LOOK_AHEAD) -> None:
        self.forward, self.runtime, self.stream = forward, runtime, stream
        self.graph: Graph[Tensor] | None = None

    def __call__(self, images: Tensor, paths: Paths = PLAIN) -> Tensor:
        runtime, low = self.runtime, self.runtime.precision != "fp32"
        with (
            torch.no_grad(),
            torch.autocast(runtime.device.type, runtime.dtype, low, cache_enabled=False),
            kernels_of(paths),
        ):
            return self._replay(images) if CUDA_GRAPHS in paths else self.forward(images)

    def _replay(self, images: Tensor) -> Tensor:
        if self.graph is None:
            forward, example = self.forward, {"images": images}
            self.graph = Graph(lambda tensors: forward(tensors["images"]), example, images.device, self.stream)
            self.graph.warm_up()
            self.graph.record()
        if images.shape != self.graph.inputs["images"].shape:
            return self.forward(images)
        return self.graph({"images": images}).clone()


class FrozenPath:
    """Prepares each frozen extractor once, and runs any number of them as one function."""

    def __init__(self, runtime: Runtime, strategy: str = "loop") -> None:
        self.runtime, self.on_gpu = runtime, runtime.device.type == "cuda"
        self.strategy = strategy if self.on_gpu or strategy == "grouped" else "loop"
        self.copies: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()

    def features(self, extractors: Sequence[nn.Module]) -> Extract:
        if not self.runtime.tuned:
            return Extract(_loop(extractors), self.runtime)
        together = {"loop": _loop, "cudnn": _loop, "streams": _streams, "grouped": _grouped}[self.strategy]
        forward = together([self._prepared(extractor) for extractor in extractors])
        if not self.on_gpu and self.strategy == "loop":
            forward = _in_pieces(forward, extractors[0])
        return Extract(forward, self.runtime)

    def int8_features(self, extractors: Sequence[nn.Module], sample: Tensor) -> Extract:
        """The same in int8, for images like those of `sample`. An extractor that amplifies the rounding is left out."""
        chosen: list[nn.Module] = []
        only_folded = self.runtime.tuned and self.runtime.precision == "fp32" and not self.runtime.compiled
        for number, fast in enumerate(map(self._prepared if only_folded else folded, extractors), start=1):
            quantised = Int8Extractor(fast, sample)
            chosen.append(quantised if quantised.error <= LARGEST_ERROR else fast)
            if chosen[-1] is fast and self.runtime.rank == 0:
                log.warning(
                    f"Frozen extractor {number} stays in floating point for this stage, since int8 would change its "
                    f"features by {quantised.error:.0%}."
                )
        return Extract(_in_pieces(_loop(chosen), extractors[0], value_bytes=1), self.runtime)

    def teacher(self, module: nn.Module) -> Extract:
        """The same for a module that is fixed only for the present stage."""
        return Extract(_loop([self._prepared(module) if self.runtime.tuned else module]), self.runtime, RECORDING)

    def _prepared(self, module: nn.Module) -> nn.Module:
        """Its fast copy. That is kept only for a frozen module, since any other may learn before the next call."""
        if is_frozen(module) and module in self.copies:
            return self.copies[module]
        fast = folded(module)
        for layer in fast.modules():  # cast once what autocast would cast on every call
            if type(layer) in (nn.Conv2d, nn.Linear):
                layer.to(self.runtime.dtype)
        if self.strategy == "cudnn":  # the compiler cannot trace those operators, so they take its place
            fuse(fast)
        elif self.runtime.compiled:
            compile_extractors(fast)
        if is_frozen(module):
            self.copies[module] = fast
        return fast

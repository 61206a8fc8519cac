"""Put a method's modules into the state that one stage needs, and take them out again."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.methods import Method, Stage
from harness.models.network import Extractor, unfrozen
from harness.models.pretrained import Pretrained
from harness.models.resnet import Block
from harness.training.distributed import Runtime
from harness.training.fast_paths import Effects, compiled_extractors
from harness.training.optimizer import Engine, Trained
from sharding.batchnorm import BatchNorm, adapted_batch_norm


def trained_modules(stage: Stage) -> list[nn.Module]:
    return [module for part in stage.trains if isinstance(part, nn.Module) for module in unfrozen(part)]


def trained_parameters(method: Method, stage: Stage) -> dict[str, nn.Parameter]:
    """The parameters that a stage trains, by the names under which the optimiser's state is saved."""
    wanted = {part for part in stage.trains if isinstance(part, nn.Parameter)}
    wanted |= {parameter for module in trained_modules(stage) for parameter in module.parameters(recurse=False)}
    named = {name: parameter for name, parameter in method.named_parameters() if parameter in wanted}
    if len(named) < len(wanted) or not named:
        raise ValueError(f"Stage {stage.name!r} should train parameters, and only those that the method holds.")
    return named


def _pretrained(method: Method) -> list[Pretrained]:
    return [part for part in method.modules() if isinstance(part, Pretrained)]


def _matrices(method: Method) -> set[nn.Parameter]:
    """The weights of the hidden layers: every convolution's, and the linear layers' inside an extractor."""
    extractors = [part for part in method.modules() if isinstance(part, Extractor)]
    layers: list[Any] = [layer for part in extractors for layer in part.modules() if isinstance(layer, nn.Linear)]
    layers += [layer for layer in method.modules() if isinstance(layer, nn.Conv2d)]
    return {layer.weight for layer in layers}


def to_optimise(method: Method, stage: Stage) -> Trained:
    # Pretrained weights learn more slowly than the new ones, whose rate would ruin them.
    factors = {own: method.config.model.lr_factor for part in _pretrained(method) for own in part.parameters()}
    parameters = trained_parameters(method, stage)
    return Trained(parameters, set(stage.no_decay), factors, _matrices(method), stage.non_negative)


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """A recomputed forward pass must not update BatchNorm's running statistics a second time."""
    before = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


@contextmanager
def recomputed(extractor: nn.Module) -> Iterator[list[nn.Module]]:
    """Within it, the extractor's blocks keep no activations, and run again in the backward pass. Yields the blocks."""
    blocks = list(_blocks(extractor)) or [extractor]
    for block in blocks:
        vars(block)["forward"] = functools.partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=lambda block=block: (nullcontext(), _statistics_kept(block)),
        )
    try:
        yield blocks
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The units of recomputation: residual and transformer blocks, by PyTorch's usual names for them."""
    if isinstance(module, Block) or type(module).__name__.endswith(("Block", "Bottleneck")):
        yield module
    else:
        for child in module.children():
            yield from _blocks(child)


@contextmanager
def training_mode(method: Method, stage: Stage, runtime: Runtime) -> Iterator[None]:
    """Only the stage's modules learn, with BatchNorm across the ranks, and compiled or recomputed extractors."""
    config, modules = method.config, trained_modules(stage)
    method.requires_grad_(False).eval()  # a trainable parameter that the loss does not reach would still decay
    for parameter in trained_parameters(method, stage).values():
        parameter.requires_grad_(True)
    # Pretrained weights move too slowly to follow a change in their BatchNorm statistics.
    kept = {layer for part in _pretrained(method) for layer in part.modules() if isinstance(layer, BatchNorm)}
    for module in modules:
        module.training = not stage.fixed_statistics and module not in kept

    with ExitStack() as stack:
        stack.callback(method.eval)
        across_ranks = runtime.world_size > 1 and config.model.batch_norm == "global"
        for layer in (module for module in dict.fromkeys(modules) if isinstance(module, BatchNorm)):
            stack.enter_context(adapted_batch_norm(layer, across_ranks))
        for extractor in (module for module in dict.fromkeys(modules) if isinstance(module, Extractor)):
            if config.engine.recompute:
                stack.enter_context(recomputed(extractor))
            elif runtime.compiled:
                stack.enter_context(compiled_extractors(extractor))
        yield


@contextmanager
def differentiable(
    method: Method, phase_name: str, parts: Iterable[nn.Module | nn.Parameter]
) -> Iterator[dict[str, nn.Parameter]]:
    """For a while, these parts of the method have gradients, and no others. Yields their parameters by name."""
    wanted = {own for part in parts for own in (part.parameters() if isinstance(part, nn.Module) else [part])}
    named = {name: parameter for name, parameter in method.named_parameters() if parameter in wanted}
    if len(named) < len(wanted):
        raise ValueError(f"Phase {phase_name!r} asks for gradients of parameters that the method does not hold.")
    before = {parameter: parameter.requires_grad for parameter in method.parameters()}
    for parameter in before:
        parameter.requires_grad_(parameter in wanted)
    try:
        with torch.set_grad_enabled(bool(named)):
            yield named
    finally:
        for parameter, required in before.items():
            parameter.requires_grad_(required)


@contextmanager
def rolled_back(method: Method, stage: Stage, engine: Engine) -> Iterator[Callable[[], Effects]]:
    """Put the weights, the buffers and the optimiser back afterwards, in place. Yields a reader of their changes."""
    changing = {*unfrozen(method), *trained_modules(stage)}
    modules = [(prefix, module) for prefix, module in method.named_modules() if module in changing]
    buffers = [(module, dict(module.named_buffers(recurse=False))) for _, module in modules]
    weights = {name: own for prefix, module in modules for name, own in module.named_parameters(prefix, False)}
    kinds: dict[str, Mapping[str, torch.Tensor]] = {
        "weights": weights | dict(engine.parameters),
        "statistics": {name: own for prefix, module in modules for name, own in module.named_buffers(prefix, False)},
        "moments": {f"number {number}": own for number, own in enumerate(engine.state_tensors())},
    }
    before = {now: now.detach().clone() for tensors in kinds.values() for now in tensors.values()}
    updates = engine.updates

    def changes() -> Effects:
        return {
            kind: {name: now.detach() - before[now] for name, now in tensors.items() if now.is_floating_point()}
            for kind, tensors in kinds.items()
        }

    try:
        yield changes
    finally:
        engine.updates = updates
        for module, own in buffers:  # a user's loss may have put another tensor in a buffer's place
            module._buffers.update(own)
        for now, then in before.items():
            now.data.copy_(then)


def weights_checksum(module: nn.Module) -> int:
    """The CRC-32 of the values that the module's `state_dict` holds."""
    tensors = [
        tensor
        for part in module.modules()
        for name, tensor in (part._parameters | part._buffers).items()
        if tensor is not None and name not in part._non_persistent_buffers_set
    ]
    with torch.no_grad():
        flat = torch._utils._flatten_dense_tensors(tensors) if tensors else torch.zeros(0)
        return zlib.crc32(flat.detach().cpu().view(torch.uint8).numpy().data)

"""What the trainer needs to know about a model."""

import copy
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
FROZEN, LEARNS = "frozen_for_good", "learns_in_part"  # marks among a module's attributes
AS_PUBLISHED = "identity"  # another, of a pretrained backbone whose features other runs may share


class Extractor(nn.Module):
    """Images [n, 3, S, S] -> features [n, dim]. The heavy part: the trainer compiles or recomputes it."""

    dim: int
    entry_points: ClassVar[tuple[str, ...]] = ("forward",)  # the methods through which images enter it


class Network(nn.Module):
    """A test-time model: normalised images [n, 3, S, S] -> scores [n, classes seen].

    `frozen` is the concatenated output of `frozen_extractors()` on these images, when the caller already has it.
    """

    class_names: list[str]  # set by `load_model`
    gives_logits = True  # False if its scores are similarities or the like, whose softmax would mean nothing

    def frozen_extractors(self) -> list[nn.Module]:
        """The extractors that will never change again. Their features are computed on the fast path, and cached."""
        return []

    def needs_images(self) -> bool:
        """False if `frozen` is all that it reads. Evaluation then decodes no image whose features it knows."""
        return True

    def features(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        """What herding compares: [n, d]."""
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor, frozen: Tensor | None = None) -> Tensor:
        return self.classify(self.features(images, frozen))

    def shown_scores(self, scores: Tensor) -> Tensor:
        """Its scores as a user sees them: probabilities if they are logits, and otherwise as they are."""
        return scores.softmax(1) if self.gives_logits else scores

    def unused_parameters(self) -> int:
        """How many of its parameters take no part in a prediction. The results leave them out of its size."""
        return 0


def freeze(module: M) -> M:
    """Promise that `module` never changes again: it stays in eval mode, out of the engine, and is saved only once.

    The exception is a part of it that a stage names in `trains`, such as an adapter. The rest stays frozen.
    """
    vars(module)[FROZEN] = True
    return module.requires_grad_(False).eval()


def is_frozen(module: nn.Module) -> bool:
    """Whether `freeze` was called on it, and no part of it has learned since."""
    return FROZEN in vars(module) and LEARNS not in vars(module)


def unfrozen(module: nn.Module) -> Iterator[nn.Module]:
    """What trains when a stage names `module`: itself and its parts, less those that `freeze` was called on."""
    if FROZEN not in vars(module):
        yield module
        for child in module.children():
            yield from unfrozen(child)


def note_learning(module: nn.Module, parts: Container[nn.Module | nn.Parameter], inside: bool = False) -> bool:
    """Mark the way from each frozen module down to those of `parts` that lie inside it. True if `module` holds any.

    A mark is never taken back, so whatever was cached or saved of a module while it was frozen is never used again.
    """
    inside |= FROZEN in vars(module)
    below = [note_learning(child, parts, inside) for child in module.children()]
    learns = module in parts or any(own in parts for own in module.parameters(recurse=False)) or any(below)
    if learns and inside:
        vars(module)[LEARNS] = True
    return learns


def frozen_parts(root: nn.Module) -> dict[str, nn.Module]:
    """By name, the largest modules of which nothing will change. It does not look inside them."""

    def within(module: nn.Module, prefix: str, inside: bool) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if is_frozen(child) or (inside and LEARNS not in vars(child) and child.state_dict()):
                yield prefix + name, child
            else:
                yield from within(child, f"{prefix}{name}.", inside or FROZEN in vars(child))

    return dict(within(root, "", False))


def marks(root: nn.Module) -> dict[str, list[str]]:
    """What is frozen and what learns inside it, which no `state_dict` says."""
    return {mark: [name for name, part in root.named_modules() if mark in vars(part)] for mark in (FROZEN, LEARNS)}


def set_marks(root: nn.Module, marked: Mapping[str, list[str]]) -> None:
    for mark, names in marked.items():
        for name in names:
            vars(root.get_submodule(name))[mark] = True


def trainable_copy(module: M) -> M:
    """A copy, BatchNorm statistics included, of which no part is frozen."""
    clone = copy.deepcopy(module)
    for part in clone.modules():
        for mark in FROZEN, LEARNS, AS_PUBLISHED:
            vars(part).pop(mark, None)
    return clone.requires_grad_(True)


def frozen_copy(module: M) -> M:
    return freeze(trainable_copy(module))


def reset_linear(layers: Iterable[nn.Module]) -> None:
    """U(±1/√fan-in), drawn on the CPU so that the values do not depend on the device."""
    with torch.no_grad():
        for layer in (part for module in layers for part in module.modules() if isinstance(part, nn.Linear)):
            bound = 1 / math.sqrt(layer.in_features)
            for parameter in layer.parameters():
                parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound))


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def parameters_in_use(model: nn.Module) -> int:
    return parameter_count(model) - (model.unused_parameters() if isinstance(model, Network) else 0)

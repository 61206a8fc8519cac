"""What a method can ask the trainer to do during a task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from harness.config.schema import Schedule
from harness.methods.batch import Batch, Chunk
from sharding.plan import Ids, Plan

# A loss is one term per row, [rows], of which the global mean is taken; or a scalar whose mean over ranks is the loss,
# such as `batch.mean(...)`, `batch.global_mean(...)`, or a penalty on parameters alone.
Losses = dict[str, Tensor]


@dataclass
class Stage:
    """Optimise `trains` on `samples`. Everything else in the method is held fixed, in eval mode."""

    name: str
    samples: Ids
    trains: Sequence[nn.Module | nn.Parameter]
    losses: Callable[[Batch], Losses]
    schedule: Schedule
    views: int = 1
    weights: Mapping[str, float] = field(default_factory=dict)  # otherwise the setting `<name>_weight`, or 1
    frozen: Sequence[nn.Module] = ()  # frozen extractors, whose features arrive as `batch.frozen`
    teacher: nn.Module | None = None  # does not change during the stage; called as `batch.teacher`
    no_decay: Sequence[nn.Parameter] = ()
    # epoch -> an edit of the weights, before the nearest step. From `schedule.epochs` on, it follows the last step.
    events: Mapping[float, Callable[[], None]] = field(default_factory=dict)
    view_bank: int = 0  # fixed views per image, whose frozen features are computed once
    repeats: int = 1  # repeated augmentation
    randaugment: bool = False  # whatever `augment.randaugment` says
    fixed_statistics: bool = False  # keep even the trained modules in eval mode
    # `losses` does the same operations on the same shapes in every step, and takes whatever changes from the batch's
    # tensors. The trainer may then record it once as a CUDA graph, and never call it again.
    capturable: bool = False
    passes: int = 1  # of each view through the trained extractors, with gradients; only for the estimate of memory
    on_hand: Ids | None = None  # images that `batch.embed` may ask for in any step; every rank holds their pixels
    classifier_only: bool = False  # it trains on `batch.frozen`, so `train.classifier_views` may give it a view bank
    needs_images: bool = True  # False if `losses` never reads `batch.images`. With a view bank, none is then loaded
    # The batch -> the images that replace its own, as in CutMix, before the frozen extractors and the losses see them.
    transform: Callable[[Batch], Tensor] | None = None
    non_negative: Sequence[nn.Parameter] = ()  # clamped at 0 after each update

    def plan(self, key: int) -> Plan:
        """The stage's batches."""
        schedule = self.schedule
        plan = Plan(
            self.samples,
            key,
            schedule.batch_size,
            schedule.epochs,
            self.views,
            drop_last=schedule.drop_last,
            repeats=self.repeats,
            fixed_views=self.view_bank,
        )
        if schedule.steps and plan.steps:
            plan.steps, plan.epochs = schedule.steps, -(-schedule.steps // plan.steps_per_epoch)
        return plan

    def in_steps(self, steps: int) -> "Stage":
        """The same stage, with its schedule and its events stretched or shrunk to so many steps."""
        return replace(self, schedule=self.schedule.model_copy(update={"steps": steps}))

    def total_views(self) -> int:
        plan = self.plan(0)
        epochs, more_steps = divmod(plan.steps, plan.steps_per_epoch)
        return (epochs * plan.epoch_rows + more_steps * plan.batch_size) * self.views

    @property
    def reads_images(self) -> bool:
        return self.needs_images or not (self.view_bank and self.frozen)


@dataclass
class Herd:
    """Update the memory now. Without this phase, a method that has a memory gets it updated after its last one."""

    augmented: bool = False  # compare images under the training augmentation
    refresh: bool = False  # compute `Method.exemplar_values` again for the old exemplars too
    embed: Callable[[Tensor], Tensor] | None = None  # images -> the features to compare, in place of `model.features`


@dataclass
class Survey:
    """Embed `samples` under the test transform, summarise each class, and hand all the summaries to `store`."""

    name: str
    samples: Ids
    embed: Callable[[Tensor], Tensor]  # images [n, 3, S, S] -> [n, d]
    summarise: Callable[[Tensor], Tensor]  # one class's [n, d] -> a tensor of a fixed shape
    store: Callable[[Tensor], object]  # gets them stacked in class order; should write to the method's buffers


@dataclass
class Features:
    """Hand `store` the frozen extractors' features of `samples` under the test transform, and their labels.

    Every rank gets all rows. Those of a `fixed_backbone` come from a cache that all runs share.
    """

    name: str
    samples: Ids
    extractors: Sequence[nn.Module]
    store: Callable[[Tensor, Tensor], object]  # gets [n, k * d] and [n]; should write to the method's buffers


@dataclass
class Statistics:
    """Stream `samples` through `measure` a chunk at a time, add up what it returns, and hand the sums to `store`.

    The sums are in float64 and span all ranks. The method is in eval mode, and there is no autocast.
    """

    name: str
    samples: Ids
    measure: Callable[[Chunk], Mapping[str, Tensor]]  # named sums over the chunk's images, each of a fixed shape
    store: Callable[[dict[str, Tensor]], object]  # should write to the method's buffers
    gradients: Sequence[nn.Module | nn.Parameter] = ()  # what `chunk.gradients` differentiates by
    chunk_size: int | None = None  # the most images in a chunk, which is never divided among ranks
    augmented: bool = False  # the training augmentation, in a shuffled order; otherwise the test transform
    frozen: Sequence[nn.Module] = ()  # frozen extractors, whose features arrive as `chunk.frozen`


@dataclass
class Score:
    """Judge the method on `samples`. After the `yield`, `value` holds the result, also in a continued run."""

    name: str
    samples: Ids
    terms: Callable[[Chunk], Tensor] | None = None  # [n], to average; by default 1 where the prediction is right
    by_class: bool = False  # every class counts the same, however many of the samples it has
    value: float = field(default=0.0, init=False)


Phase = Stage | Herd | Survey | Features | Statistics | Score
Phases = Iterator[Phase]

"""The interface between a method and the trainer."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from harness.benchmark.tasks import Task, TaskData
from harness.config.schema import Config, MethodSettings, Schedule
from harness.methods.batch import Chunk
from harness.methods.phases import Phases
from harness.models.network import Network

SECOND_TASK = "second task"


class Method(nn.Module):
    """A method grows its modules in `expand` and describes a task's training in `stages`.

    Its whole state is its `state_dict`. To resume, the trainer calls `expand` for each task so far, runs `stages` up to
    the saved phase without training, and loads that state. So create modules, parameters and buffers only in
    `__init__` and `expand`, and keep there whatever a later phase depends on. torch's generator is seeded for both.
    """

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    recipe: ClassVar[str] = "replay"  # the shipped method whose settings a user's own class starts from
    defaults: ClassVar[Mapping[str, Any]] = {}  # and the keys that it changes in them
    uses_memory: ClassVar[bool] = True
    sees_past: ClassVar[bool] = False  # gets all earlier training images: only for bounds and analyses
    capturable: ClassVar[bool] = False  # passed on to `Stage.capturable` by the DER family; never inherited
    # Keys that nothing reads in the first task, for `--from`. Declaring it also promises that the class never looks at
    # later tasks or at `config.protocol`. It is never inherited.
    unused_in_first_task: ClassVar[Sequence[str] | None] = None
    # The full form of that: each key that takes effect late -> SECOND_TASK, or the first stage that reads it. It also
    # promises that each stage has the schedule of its name, and that the numbers of phases depend on no result.
    late_keys: ClassVar[Mapping[str, str] | None] = None
    # The losses of these names are compared with what guessing gives, at the end of each stage.
    cross_entropies: ClassVar[Sequence[str]] = ("ce",)
    binary_cross_entropies: ClassVar[Sequence[str]] = ()
    discards: ClassVar[Sequence[str]] = ()  # the attributes that the next task makes anew, so they cost no memory
    chooses_exemplars: ClassVar[bool] = False  # these two follow from the functions that the class defines
    stores_values: ClassVar[bool] = False

    model: Network  # all that is used at test time
    task: Task  # the current one

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass may read values on the host, and a replayed graph would keep the first step's for ever.
        cls.capturable = vars(cls).get("capturable", False)
        cls.unused_in_first_task = vars(cls).get("unused_in_first_task")
        cls.late_keys = vars(cls).get("late_keys")
        cls.chooses_exemplars = cls.choose_exemplars is not Method.choose_exemplars
        cls.stores_values = cls.exemplar_values is not Method.exemplar_values

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.settings: Any = config.method

    def expand(self, task: Task) -> None:
        """Add the task's modules. Called on the CPU, with no data."""
        raise NotImplementedError

    def stages(self, task: Task, data: TaskData) -> Phases:
        """Yield the task's phases. Code after a `yield` runs when that phase is done."""
        raise NotImplementedError

    def scores(self, images: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        """Named scores to evaluate. "accuracy" is the headline; a name ending in "_task" scores tasks, not classes."""
        return {"accuracy": self.model(images, frozen)}

    def choose_exemplars(self, features: Tensor, label: int, count: int) -> Sequence[int] | Tensor:
        """A rule in place of herding: `count` rows of one class's features [n, d], best first."""
        raise NotImplementedError

    def exemplar_values(self, chunk: Chunk) -> Mapping[str, Tensor]:
        """Named values [n, ...] to keep with these exemplars. A later stage reads them with `batch.stored`."""
        return {}

    @classmethod
    def reads_ahead(cls, config: Config, task: Task) -> dict[str, Any]:
        """For `--from`: what `expand` reads of later tasks or of the memory's size, under names for a message."""
        return {}

    def kept_state(self) -> dict[str, Tensor]:
        """The part of its state that the next task needs."""
        discarded = tuple(f"{name}." for name in self.discards)
        return {key: own for key, own in self.state_dict(keep_vars=True).items() if not f"{key}.".startswith(discarded)}

    def measurements(self) -> dict[str, Any]:
        """Figures to record after each task, as plain data."""
        return {}

    def schedule(self) -> Schedule:
        """The main stage's: `train`, and on the first task whatever `stages.first` changes."""
        return self.config.schedule("train" if self.task.index else "first")

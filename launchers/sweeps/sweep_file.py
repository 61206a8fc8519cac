"""A sweep file in W&B's format: its parameters, the points that its search visits, and its likely mistakes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from random import Random
from statistics import NormalDist
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from harness.config.files import Settings, dotted, full_key, shipped_or_file, validated
from harness.tracking.history import EACH_STEP, EACH_TASK, FINAL, SO_FAR
from sharding.errors import InputError

Distribution = Literal[
    "constant", "categorical", "categorical_w_probabilities", "int_uniform", "uniform", "q_uniform",
    "log_uniform", "q_log_uniform", "log_uniform_values", "q_log_uniform_values",
    "inv_log_uniform", "inv_log_uniform_values", "normal", "q_normal", "log_normal", "q_log_normal", "beta", "q_beta",
]  # fmt: skip
LARGEST_EXPONENT = 700
MAX_TRIALS = 2000
FIRST_TASK_WINS = "Bayesian search scores a trial by its best {}, which is usually the first. Use avg or last."


def _tidy(number: float, digits: int) -> int | float:
    """Without the noise of binary fractions, and whole if it can be, for keys that count something."""
    rounded = float(f"{number:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


class Parameter(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    distribution: Distribution | None = None
    value: Any = None
    values: list[Any] = Field([], min_length=1)
    probabilities: list[NonNegativeFloat] | None = None
    min: int | float = 0
    max: int | float = 0
    q: PositiveFloat = 1
    mu: float = 0
    sigma: PositiveFloat = 1
    a: PositiveFloat = 1
    b: PositiveFloat = 1

    @model_validator(mode="before")
    @classmethod
    def _infer_distribution(cls, given: Any) -> Any:
        """Infer it as W&B does. Bounds count as integers only if both are written without a point."""
        if not isinstance(given, dict):
            raise ValueError("it should hold `value: X`, `values: [X, Y]`, or `min` and `max`")
        if "value" in given and "values" in given:
            raise ValueError("give `value` or `values`, not both")
        if "value" in given or "values" in given:
            inferred = "constant" if "value" in given else "categorical"
        else:
            whole = all(str(given.get(bound)).lstrip("+-").isdecimal() for bound in ("min", "max"))
            inferred = "int_uniform" if whole else "uniform"
        return given | {"distribution": given.get("distribution") or inferred}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        kind = self.kind
        bounds = ["min", "max"] if "uniform" in kind else []
        needed = {"constant": ["value"], "categorical": ["values"]}.get(kind, bounds)
        if missing := [name for name in needed if name not in self.model_fields_set]:
            raise ValueError(f"a {kind} parameter needs {' and '.join(missing)}")
        if self.min > self.max:
            raise ValueError("min is greater than max")
        if kind.endswith("_values") and self.min <= 0:
            raise ValueError(f"{kind} needs a positive min")
        if kind.endswith("log_uniform") and max(-self.min, self.max) > LARGEST_EXPONENT:
            raise ValueError(f"the bounds of {kind} are logarithms. Use {kind}_values")
        if self.probabilities and (len(self.probabilities) != len(self.values) or not sum(self.probabilities)):
            raise ValueError("there should be one probability for each value")
        return self

    @property
    def kind(self) -> str:
        return str(self.distribution).removesuffix("_w_probabilities")

    def grid_size(self, with_max: bool = False) -> int | None:
        """Its number of values, or None if it is continuous. W&B's `q_uniform` stops short of `max`."""
        steps = (self.max - self.min) / self._spacing
        if self.kind == "q_uniform" and not with_max:
            return math.ceil(steps)
        if self.kind in ("int_uniform", "q_uniform"):
            return math.floor(steps + 1e-9) + 1
        return {"constant": 1, "categorical": len(self.values)}.get(self.kind)

    @property
    def _spacing(self) -> float:
        return self.q if self.kind == "q_uniform" else 1

    def on_grid(self, index: int) -> Any:
        if self.kind in ("constant", "categorical"):
            return (self.values or [self.value])[index]
        return _tidy(self.min + index * self._spacing, 12)

    def without_noise(self, value: Any) -> Any:
        """A value of W&B's as our grid has it: 0.3 for 0.30000000000000004."""
        if self.kind != "q_uniform":
            return value
        ours = self.on_grid(round((float(value) - self.min) / self.q))
        return ours if math.isclose(ours, float(value), rel_tol=1e-9) else value

    def draw(self, random: Random) -> Any:
        kind, low, high = self.kind, self.min, self.max
        if kind in ("constant", "categorical"):
            return random.choices(self.values or [self.value], self.probabilities)[0]
        if kind == "int_uniform":
            return math.floor(low + random.random() * (high - low + 1))
        if kind.endswith("_values"):  # 1/X is log-uniform when X is, so the inverse kind is the same
            number = math.exp(random.uniform(math.log(low), math.log(high)))
        elif "beta" in kind:
            number = random.betavariate(self.a, self.b)
        elif "normal" in kind:
            number = NormalDist(self.mu, self.sigma).inv_cdf(random.random())
        else:
            number = random.uniform(low, high)
        if "log_" in kind and not kind.endswith("_values"):
            number = math.exp(min(LARGEST_EXPONENT, -number if kind.startswith("inv_") else number))
        return _tidy(round(number / self.q) * self.q, 12) if kind.startswith("q_") else _tidy(number, 6)


class Metric(BaseModel):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"

    @model_validator(mode="before")
    @classmethod
    def _infer_goal(cls, given: Any) -> Any:
        """Maximise an accuracy. W&B's default is to minimise, which would name the worst setting the best."""
        name = str(given.get("name")) if isinstance(given, dict) else ""
        return {"goal": "maximize"} | given if name.startswith("eval/") or name in (*SO_FAR, "bwt", "fwt") else given


class Header(BaseModel):
    """All but the parameters. What only W&B's server or agent acts on is left to them to check."""

    model_config = ConfigDict(extra="forbid")

    method: Literal["grid", "random", "bayes"]
    metric: Metric | None = None
    run_cap: PositiveInt | None = None
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None
    program: str | None = None
    command: list[str | None] | None = None
    early_terminate: dict[str, Any] | None = None


@dataclass(frozen=True)
class SweepFile:
    name: str
    header: Header
    parameters: dict[str, Parameter]  # by dotted key
    content: dict[str, Any]  # as it was written

    def points(self, fixed: Mapping[str, Any], count: int | None, with_max: bool = False) -> list[Settings]:
        """The values of the parameters that are not `fixed`, for each trial. A larger count extends the same list."""
        free = {key: parameter for key, parameter in self.parameters.items() if key not in fixed}
        count = count or self.header.run_cap
        if self.header.method == "bayes":
            raise InputError("Bayesian search runs on W&B's server. Add --agent, or use method: grid or random.")
        if self.header.method == "random":
            if not count:
                raise InputError("A random search has no end. Add --count N, or run_cap to the file.")
            self._check_size(count)
            return [{key: free[key].draw(Random(f"{key} {index}")) for key in free} for index in range(count)]
        sizes = self.grid_sizes(fixed, with_max)
        total = math.prod(sizes.values())
        count = min(count or total, total)
        self._check_size(count)
        # The last parameter changes fastest, and none gets beyond its first `count` values.
        axes = [[free[key].on_grid(index) for index in range(min(size, count))] for key, size in sizes.items()]
        return [dict(zip(sizes, values, strict=True)) for values in islice(product(*axes), count)]

    def grid_sizes(self, fixed: Mapping[str, Any], with_max: bool = False) -> dict[str, int]:
        sizes = {}
        for key in (key for key in self.parameters if key not in fixed):
            if (size := self.parameters[key].grid_size(with_max)) is None:
                raise InputError(f"{key} is continuous, so it has no grid. List its values, or use method: random.")
            if not size:
                raise InputError(f"{key} has no values, since a q_uniform grid stops short of max. Raise max.")
            sizes[key] = size
        return sizes

    def _check_size(self, trials: int) -> None:
        if trials > MAX_TRIALS:
            raise InputError(
                f"{self.name} has {trials:,} trials, and a sweep takes {MAX_TRIALS:,}. "
                "Search fewer, or take the first N with --count N."
            )

    def searched(self, fixed: Settings) -> dict[str, Any]:
        """The `parameters` section as it was written, less the keys that the command line fixes."""
        return _without(self.content["parameters"], fixed)


def _without(section: Mapping[str, Any], fixed: Settings, prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, given in section.items():
        if "parameters" in given:
            if inner := _without(given["parameters"], fixed, f"{prefix}{name}."):
                kept[name] = {"parameters": inner}
        elif dotted({f"{prefix}{name}": None}).keys() - fixed.keys():
            kept[name] = given
    return kept


def read_parameters(section: Any, source: str, prefix: str = "") -> dict[str, Parameter]:
    if not isinstance(section, dict) or not section:
        raise InputError(f"{source} needs `parameters`, such as `method.lambda1: {{values: [0.5, 0.9]}}`.")
    found: dict[str, Parameter] = {}
    for name, given in section.items():
        key = f"{prefix}{name}"
        if isinstance(given, dict) and "parameters" in given:
            more = read_parameters(given["parameters"], source, f"{key}.")
        else:
            parameter = validated(Parameter, given, f"{source}, parameter {key}: ")
            whole_sections = any(isinstance(value, dict) for value in (parameter.value, *parameter.values))
            more = {key if whole_sections else full_key(key): parameter}
        if twice := more.keys() & found.keys():
            raise InputError(f"{source} gives the parameter {min(twice)} twice. Keep one.")
        found |= more
    return found


def load_sweep(source: str) -> SweepFile:
    name, content = shipped_or_file(source, "sweep or study", "sweeps", "studies")
    parameters = read_parameters(content.get("parameters"), source)
    fields = {key: value for key, value in content.items() if key != "parameters"}
    header = validated(Header, fields, f"{source} is not a valid sweep file: ")
    return SweepFile(header.name or name, header, parameters, content)


def _metric_doubts(sweep: SweepFile, steered: bool) -> Iterator[str]:
    header = sweep.header
    if not (metric := header.metric):
        if steered and (header.method == "bayes" or header.early_terminate):
            yield "Bayesian search and early_terminate need a metric. Add `metric: {name: avg, goal: maximize}`."
        return
    name = metric.name
    each_task = name in EACH_TASK or bool(re.fullmatch(r"eval/task_\d+", name))
    if not each_task and name not in (*FINAL, *EACH_STEP):
        yield (
            f"The sweep's metric, {name}, is never logged unless it is a loss or a score of the method's own, so no "
            "trial can be ranked by it. Every run logs avg, last and loss."
        )
    if steered and header.command and metric.goal == "maximize" and "goal" not in sweep.content["metric"]:
        yield f"The metric has no goal, so a sweep that `wandb sweep` creates seeks the lowest {name}. Add one."
    if steered and header.early_terminate and name in FINAL and name not in SO_FAR:
        yield f"{name} is logged only when a trial ends, so early_terminate can stop none. Use avg or last."
    if steered and header.method == "bayes" and each_task:
        yield FIRST_TASK_WINS.format(name)


def doubts(sweep: SweepFile, overrides: Settings, steered: bool) -> Iterator[str]:
    """What the file allows, but its author hardly meant. `steered` says that W&B's server chooses the trials."""
    yield from _metric_doubts(sweep, steered)
    for key, parameter in sweep.parameters.items():
        if key not in overrides and parameter.kind.endswith("log_uniform") and parameter.min > 0:
            sign = -1 if parameter.kind.startswith("inv_") else 1
            low, high = sorted(math.exp(sign * bound) for bound in (parameter.min, parameter.max))
            yield (
                f"The bounds of {parameter.kind} are logarithms, so {key} lies between {low:.3g} and {high:.3g}. "
                f"For values from {parameter.min:g} to {parameter.max:g}, use {parameter.kind}_values."
            )

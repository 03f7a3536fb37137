"""Metric checks: where a value is published, and what it should equal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    RootModel,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from distlab.scenario.model.parts import Part
from distlab.scenario.model.sources import Source, number_as_text

FUNCTIONS = ("mean", "weighted_mean", "sum", "min", "max", "count")
BARE_WORDS = ("single_process", "every_rank")
_FORMULA_OPTIONS = ("over", "weight", "divided_by", "window", "gaps")
_CHECK_OPTIONS = ("at", "tolerance", "abs_tolerance")


def _variable_as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else number_as_text(value)


Number = Annotated[float, Field(allow_inf_nan=False)]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class SingleProcess(Part):
    """What the single-process run changes in the publisher's job."""

    command: str | list[str] | None = None
    env: dict[str, Annotated[str, BeforeValidator(_variable_as_text)]] = Field(default_factory=dict)


class Equals(Part):
    """The right answer. A file may spell it as a number, `single_process` or `every_rank`."""

    mean: Source | None = None
    weighted_mean: Source | None = None
    sum: Source | None = None
    min: Source | None = None
    max: Source | None = None
    count: Source | None = None
    source: Source | None = None
    single_process: SingleProcess | None = None
    every_rank: Literal[True] | None = None
    number: Number | None = None
    at_most: Number | None = None
    at_least: Number | None = None
    over: Literal["ranks", "steps", "trials", "all"] | None = None
    """None means ranks, or trials for a Tune source."""
    weight: Source | None = None
    divided_by: Source | None = None
    """Divides a sum by the sum of this source."""
    window: int | None = Field(None, ge=1)
    """Each step stands for the mean of a rank's last so many values."""
    gaps: Literal["fail", "skip", "carry"] | None = None
    """What a rank that has no value at a step does: fail the check, sit out, or repeat its last."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {"single_process": {}} if value == {"single_process": None} else value
        if value in BARE_WORDS:
            return {value: {} if value == "single_process" else True}
        try:
            return {"number": float(str(value))}
        except ValueError:
            raise ValueError(
                f"expected a number, single_process, every_rank or a mapping such as "
                f"{{mean: {{recorded: loss}}}}, not {value!r}"
            ) from None

    @model_validator(mode="after")
    def _check(self) -> Equals:
        if len(self._forms) != 1:
            found = f"; this has {' and '.join(self._forms)}" if self._forms else ""
            names = ", ".join((*FUNCTIONS, "source", *BARE_WORDS, "at_most", "at_least"))
            raise ValueError(f"`equals` needs exactly one of {names}{found}")
        takers = {"weight": ("weighted_mean",), "divided_by": ("sum",), "window": (*FUNCTIONS, "source")}
        for option in _FORMULA_OPTIONS:
            allowed = takers.get(option, FUNCTIONS)
            if getattr(self, option) is not None and self.form not in allowed:
                raise ValueError(f"`{option}` applies only to {', '.join(allowed)}")
        for option in ("window", "gaps"):
            if getattr(self, option) is not None and self.form in FUNCTIONS and self.axis != "ranks":
                raise ValueError(f"`{option}` applies only to a function over ranks, not over {self.axis}")
        if self.weighted_mean and self.weight is None and self.weighted_mean.kind != "recorded":
            raise ValueError("only `recorded` values carry weights; add `weight:` with a source for them")
        if self.over == "trials" and self.operand and not self.operand.is_file:
            raise ValueError(f"`over: trials` needs a source with trials or runs, not `{self.operand.kind}`")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("`at_least` is above `at_most`, so no value could pass")
        return self

    @model_serializer(mode="wrap")
    def _shorten(self, handler: SerializerFunctionWrapHandler) -> Any:
        if self.number is not None:
            return self.number
        return self.form if self.every_rank or self.single_process == SingleProcess() else handler(self)

    @property
    def _forms(self) -> list[str]:
        names = (*FUNCTIONS, "source", *BARE_WORDS, "number")
        bounded = self.at_most is not None or self.at_least is not None
        return [name for name in names if getattr(self, name) is not None] + ["bounds"] * bounded

    @property
    def form(self) -> str:
        """One of FUNCTIONS, "source", "single_process", "every_rank", "number" or "bounds"."""
        return self._forms[0]

    @property
    def operand(self) -> Source | None:
        """The source that a function, or `source`, is applied to."""
        return getattr(self, self.form) if self.form in (*FUNCTIONS, "source") else None

    @property
    def axis(self) -> str:
        return self.over or ("trials" if self.operand and self.operand.kind == "tune" else "ranks")


class MetricCheck(Part):
    """A published value, and what it should equal."""

    published: Source
    equals: Equals
    at: Literal["last"] | None = None
    tolerance: Tolerance = 1e-5
    abs_tolerance: Tolerance | None = None
    """None means 1e-8, or the printed precision for `output`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, value: Any) -> Any:
        """Options mean the same beside `equals`, inside it, and inside its source."""
        if not isinstance(value, dict) or not isinstance(value.get("equals"), dict):
            return value
        check, equals = dict(value), dict(value["equals"])
        _move(_CHECK_OPTIONS, equals, check)
        _move(_FORMULA_OPTIONS, check, equals)
        for name in (*FUNCTIONS, "source"):
            if isinstance(equals.get(name), dict):
                equals[name] = dict(equals[name])
                _move(_FORMULA_OPTIONS, equals[name], equals)
        return {**check, "equals": equals}

    @model_validator(mode="after")
    def _check(self) -> MetricCheck:
        if self.equals.every_rank and self.published.rank is not None:
            raise ValueError("`every_rank` reads every rank, so `published` takes no `rank`")
        return self

    @model_serializer(mode="wrap")
    def _keep_whether_given(self, handler: SerializerFunctionWrapHandler) -> Any:
        dumped = {key: value for key, value in handler(self).items() if key != "tolerance"}
        return dumped | ({"tolerance": self.tolerance} if self.has_own_tolerance else {})

    @property
    def has_own_tolerance(self) -> bool:
        """The default does not apply to whole numbers, and the same figure does if the user gave it."""
        return "tolerance" in self.model_fields_set

    def sources(self) -> Iterator[Source]:
        """The published source, then those that the right answer is made from."""
        equals = self.equals
        yield from filter(None, (self.published, equals.operand, equals.weight, equals.divided_by))

    def reads_each_rank(self, source: Source) -> bool:
        """Whether one of this check's own sources is read for all of its job's ranks."""
        if source.rank is not None:
            return False
        if source is self.published:
            return bool(self.equals.every_rank)
        return self.equals.form in FUNCTIONS and self.equals.axis in ("ranks", "all")


def _move(names: tuple[str, ...], origin: dict[str, Any], destination: dict[str, Any]) -> None:
    for name in names:
        if name in origin:
            if destination.get(name) is not None:
                raise ValueError(f"`{name}` is given twice")
            destination[name] = origin.pop(name)


class Metrics(RootModel[list[MetricCheck]]):
    model_config = ConfigDict(frozen=True, defer_build=True)

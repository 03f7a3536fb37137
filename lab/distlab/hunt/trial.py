"""One point of the search, and what was seen there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from distlab.base.words import counted
from distlab.history.result import Finding, Verdict
from distlab.hunt.deeds import Deeds
from distlab.scenario.model.conditions import Condition
from distlab.scenario.model.faults import Fault

Shape = tuple[int, ...]
"""How many ranks each node has."""
Ingredient = Condition | Fault
ONE_RANK: Shape = (1,)


@dataclass(frozen=True)
class Trial:
    shape: Shape
    ingredients: tuple[Ingredient, ...] = ()

    def __hash__(self) -> int:
        # Conditions and faults may hold lists.
        return hash((self.shape, len(self.ingredients)))

    @property
    def size(self) -> tuple[int, int, int]:
        """What shrinking lowers."""
        return sum(self.shape), len(self.shape), len(self.ingredients)

    def contains(self, other: Trial) -> bool:
        """Whether it has every node, rank, condition and fault that another trial has."""
        return holds(self.shape, other.shape) and all(each in self.ingredients for each in other.ingredients)

    def plus(self, conditions: Iterable[Condition]) -> Trial:
        """With those of some conditions whose kind it lacks."""
        own = {type(each) for each in self.ingredients}
        added = {type(each): each for each in conditions if type(each) not in own}
        return Trial(self.shape, (*self.ingredients, *added.values()))

    def __str__(self) -> str:
        extras = ", ".join(map(describe_ingredient, self.ingredients))
        return describe_shape(self.shape) + (f", with {extras}" if extras else "")


def holds(shape: Shape, other: Shape) -> bool:
    return len(shape) >= len(other) and all(own >= count for own, count in zip(shape, other, strict=False))


def describe_shape(shape: Shape) -> str:
    is_even = len(set(shape)) == 1
    ranks = counted(shape[0], "rank") if is_even else f"{'+'.join(map(str, shape))} ranks"
    return f"{counted(len(shape), 'node')} of {ranks}"


def describe_ingredient(ingredient: Ingredient) -> str:
    if isinstance(ingredient, Fault):
        return f"the fault {ingredient.kind}"
    settings = ingredient.model_dump(mode="json", exclude_defaults=True)
    spelled = ", ".join(
        f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}" for key, value in settings.items()
    )
    return ingredient.name + (f" ({spelled})" if spelled else "")


@dataclass(frozen=True)
class Leads:
    """What the job was seen to do, which says which conditions could matter to it."""

    probes_ports: bool = False
    fixed_ports: frozenset[int] = frozenset()
    writes: int = 0
    """The most changes that one rank made to files in the project or a shared folder."""
    has_other_writers: bool = False
    """A rank other than 0 made some."""
    suggested: tuple[Trial, ...] = ()
    """The trials that its notes ask for."""

    def __or__(self, other: Leads) -> Leads:
        return Leads(
            self.probes_ports or other.probes_ports,
            self.fixed_ports | other.fixed_ports,
            max(self.writes, other.writes),
            self.has_other_writers or other.has_other_writers,
            tuple(dict.fromkeys(self.suggested + other.suggested)),
        )


@dataclass(frozen=True)
class Sighting:
    """What one run of a trial showed."""

    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    """Why it is unknown."""
    leads: Leads = Leads()
    has_failed: bool = False
    """A job did not get to its end, so whatever comes later in it stayed hidden."""
    racing_writer: tuple[str, int] | None = None
    """The job and rank that wrote a file just as another rank looked for it, if the job then failed."""
    timed_out_after_s: float | None = None
    seconds: float = 0
    folder: str | None = None
    deeds: Deeds = field(default_factory=Deeds)

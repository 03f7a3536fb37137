"""One cluster to try a job on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from distlab.base.words import counted
from distlab.scenario.model.conditions import Condition
from distlab.scenario.model.faults import Fault
from distlab.scenario.model.scenario import Scenario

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


def shape_of(scenario: Scenario, job: str | None = None) -> Shape:
    """That of one job, or else the most ranks that any job has on each node."""
    counts = [scenario.ranks_by_node(name) for name in ([job] if job else scenario.jobs)]
    return tuple(max(each.get(node, 1) for each in counts) for node in scenario.cluster.node_names)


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

"""The settings of `gradients`. A user has none to make: they tell the probe of a variant what to do."""

from __future__ import annotations

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.parts import Part

GRADIENT_MISMATCH = FindingKind(
    "gradient-mismatch", "several ranks get another gradient than one process does", moves_with_shape=True
)


class Trial(Part):
    """One round of steps in one process."""

    round: int
    """Of the ranks' run, from 0."""
    ranks: tuple[int, ...]
    """Whose samples of that round it gets. A rank that is named twice gives them twice."""
    is_first_batch_only: bool = False
    """Each batch of the accumulation is the first one again."""


class Experiment(Part):
    world: int
    rounds: int
    steps_in_a_round: int
    """More than one if optimizers take turns."""
    backwards: int
    """That a rank makes for the first step."""
    stretch: int = 1
    """How many times as many one process makes."""
    trials: tuple[Trial, ...] = ()
    """None for the ranks."""


class Gradients(Part):
    experiment: SkipJsonSchema[Experiment | None] = None
    source: SkipJsonSchema[str] = ""
    """A digest of the draws, which tells the ranks' run that they are from."""
    draws: SkipJsonSchema[list[str]] = Field(default_factory=list, exclude=True, repr=False)
    """The user's samples, which are never stored."""

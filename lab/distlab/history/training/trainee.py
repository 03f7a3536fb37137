"""One process's training within one default group. A `step` here is the number of optimizer steps taken so far."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from distlab.history.roster import Actor
from distlab.history.training.rows import Counts, Input, Inputs, Look, Looks, Loss, Losses, Steps
from distlab.protocol.codes import Cargo, Keeper, TensorRole
from distlab.protocol.events import Stack
from distlab.protocol.training import WIDTH, PassBegan, Step

__all__ = ["Input", "Look", "Loss", "Model", "Pass", "Tensor", "Trainee", "pick"]


@dataclass(eq=False)
class Pass:
    """What one iteration of a loader handed to the job, in order."""

    facts: PassBegan
    loader: Stack
    """Where the loader was made. It tells loaders apart, and is the same on all ranks."""
    sampler: Stack
    """Where its `DistributedSampler` was made, if it has one."""
    split: Stack
    """Where its dataset was made, if that is a `Subset`."""
    first_step: int
    last_step: int
    use: Literal["training", "evaluation", "other"] = "other"
    samples: array[int] = field(default_factory=lambda: array("Q"))
    labels: array[int] = field(default_factory=lambda: array("I"))
    indices: array[int] = field(default_factory=lambda: array("q"))
    """Each sample's place in the dataset whose fingerprint is in `facts`. Empty for a stream."""
    batch_ends: Counts = field(default_factory=Counts)
    batch_steps: Counts = field(default_factory=Counts)
    """The `step` at which each batch was drawn."""
    workers: list[int | None] = field(default_factory=list)
    """Of each batch."""
    elements: int = 0
    is_finished: bool = False

    @property
    def has_indices(self) -> bool:
        return len(self.indices) == len(self.samples) > 0

    @property
    def last_batch_start(self) -> int:
        return self.batch_ends[-2] if len(self.batch_ends) > 1 else 0


class Tensor(NamedTuple):
    name: str
    role: TensorRole
    keeper: Keeper
    ranks: tuple[int, ...] | None

    def __str__(self) -> str:
        return f"{'parameter' if self.role in ('trained', 'frozen') else 'buffer'} {self.name}"


def pick(digests: str, places: Sequence[int]) -> str:
    """Those of some tensors."""
    if len(places) * WIDTH == len(digests):
        return digests
    return "".join(digests[at * WIDTH : (at + 1) * WIDTH] for at in places)


@dataclass(eq=False)
class Model:
    signature: str
    tensors: list[Tensor]
    is_loose: bool = False
    looks: Looks = field(default_factory=Looks)
    is_closed: bool = False
    """The process was done with it, and the record is whole."""

    @property
    def architecture(self) -> tuple[str, ...]:
        """The same for a copy of it, wrapped or not."""
        return tuple(each.name for each in self.tensors if each.role == "trained")

    @property
    def last_step(self) -> float:
        return next((look.step for look in reversed(self.looks) if look.moment == "after"), math.inf)


@dataclass(eq=False)
class Trainee:
    actor: Actor
    process: str
    rank: int | None
    """In torch's default group, by which its records name ranks. None if it was in none. Show `actor.rank`."""
    group: str
    steps: Steps = field(default_factory=Steps)
    """With their gradient norms, and their times on the run's clock."""
    losses: Losses = field(default_factory=Losses)
    passes: list[Pass] = field(default_factory=list)
    trained_inputs: Inputs = field(default_factory=Inputs)
    evaluated_inputs: Inputs = field(default_factory=Inputs)
    models: list[Model] = field(default_factory=list)
    shared: set[tuple[Cargo, tuple[int, ...]]] = field(default_factory=set)

    def step(self, number: int) -> Step | None:
        """The optimizer step of that number, or the nearest."""
        return self.steps[max(0, min(number - self.steps[0].number, len(self.steps) - 1))] if self.steps else None

    def time_of(self, number: int) -> float | None:
        step = self.step(number)
        return step.time if step else None

    def passes_for(self, use: str) -> list[Pass]:
        return [each for each in self.passes if each.use == use]

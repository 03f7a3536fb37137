"""Reads a variant's sketches, and puts each step's together from those of its ranks."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, field

from distlab.checks.gradients.vectors import Vector
from distlab.history.runs import Run
from distlab.protocol.events import DataStored
from distlab.protocol.gradients import DATA_NAME, StepSketch

# Several times the rounding that correct jobs show in each type.
_TOLERANCES = {"float32": 3e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass
class Step:
    sketches: list[StepSketch]
    """By rank."""
    sizes: dict[str, int] = field(default_factory=dict)
    weights: Vector = field(default_factory=Vector)
    gradient: Vector = field(default_factory=Vector)
    """Of several copies, the lowest rank's."""
    shards: list[Vector] = field(default_factory=list)
    """What each rank adds to `gradient`."""
    unequal: list[str] = field(default_factory=list)
    """The parameters whose copies have different gradients on different ranks."""
    is_whole: bool = True

    @property
    def first(self) -> StepSketch:
        return self.sketches[0]

    @property
    def tolerance(self) -> float:
        # DDP's usual hooks send gradients in 16 bits.
        least = _TOLERANCES["float16"] if self.first.has_comm_hook else 0.0
        return max(least, *(_TOLERANCES[each.precision] for each in self.sketches))

    @property
    def is_usable(self) -> bool:
        return self.is_whole and math.isfinite(self.gradient.norm) and math.isfinite(self.weights.norm)

    @property
    def norms(self) -> list[float]:
        """By rank: the first that `clip_grad_norm_` found."""
        return [each.clips[0][0] for each in self.sketches if each.clips]

    @property
    def has_own_norms(self) -> bool:
        return bool(self.norms) and not math.isclose(min(self.norms), max(self.norms), rel_tol=self.tolerance)

    @property
    def is_clipped(self) -> bool:
        return any(norm > limit for each in self.sketches for norm, limit in each.clips)

    @property
    def clipped_to(self) -> float:
        """The share of the gradient that clipping left, if that is one number."""
        if len(self.first.clips) != 1 or self.has_own_norms or not self.is_clipped:
            return 1.0
        ((norm, limit),) = self.first.clips
        return limit / (norm + 1e-6) or 1.0

    def named_as(self, other: Step) -> Step | None:
        """A wrapper that one process does without can change the names, but not the order. None for another model."""
        if self.sizes == other.sizes:
            return self
        if list(self.sizes.values()) != list(other.sizes.values()):
            return None
        names = dict(zip(self.sizes, other.sizes, strict=True))
        weights, gradient = (
            Vector({names[name]: v for name, v in each.items()}) for each in (self.weights, self.gradient)
        )
        return Step(self.sketches, other.sizes, weights, gradient, is_whole=self.is_whole)


def read_sketches(run: Run, job: str) -> dict[str, list[StepSketch]]:
    """By process, in the order of ranks. A last line with no end was cut short by the process's death."""
    stored = [each for each in run.history.of(DataStored) if each.name == DATA_NAME]
    found = {}
    for event, (actor, data) in zip(stored, run.data(DATA_NAME), strict=True):
        lines = map(json.loads, data.split(b"\n")[:-1])
        sketches = [StepSketch(**{name: each[name] for name in StepSketch.FIELDS if name in each}) for each in lines]
        if sketches and actor.job == job:
            found[event.process] = sketches
    return dict(sorted(found.items(), key=lambda each: each[1][0].rank))


def read_steps(run: Run, job: str, world: int) -> list[Step]:
    """Those that all ranks took. Empty unless the run had that many ranks."""
    ranks = list(read_sketches(run, job).values())
    if [(each[0].rank, each[0].world) for each in ranks] != [(rank, world) for rank in range(world)]:
        return []
    return [_put_together(list(sketches)) for sketches in zip(*ranks, strict=False)]


def _put_together(sketches: list[StepSketch]) -> Step:
    step, covered = Step(sketches), Counter[str]()
    firsts: dict[tuple[str, int], list[float]] = {}
    for sketch in sketches:
        weights, shard, copies, originals = Vector(), Vector(), Vector(), Vector()
        for name, size, start, count, of_weights, of_gradient in sketch.pieces:
            step.sizes[name] = size
            if count and (name, start) in firsts:
                copies[name], originals[name] = of_gradient, firsts[name, start]
            elif count:
                weights[name], shard[name], firsts[name, start] = of_weights, of_gradient, of_gradient
                covered[name] += count
        step.weights, step.gradient = step.weights.plus(weights), step.gradient.plus(shard)
        step.shards.append(shard)
        step.unequal += [name for name in copies.differing(originals, step.tolerance) if name not in step.unequal]
    step.is_whole = all(covered[name] == size for name, size in step.sizes.items())
    return step

"""Finds out why the ranks' gradient is not one process's.

A difference alone proves nothing, since the one process may have had other samples or random numbers of its own. A
cause is named only if the ranks' gradient can be rebuilt from what that process worked out, or if their losses agree.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from distlab.checks.gradients.experiments import Experiments
from distlab.checks.gradients.settings import Trial
from distlab.checks.gradients.steps import Step
from distlab.checks.gradients.subject import NotComparable
from distlab.checks.gradients.unexplained import what_differed
from distlab.checks.gradients.vectors import Vector, fit

# A ReLU that rounding tips over, or gradients that are sent in 16 bits, can make a difference up to this.
_NOISE = 0.02
_BEYOND_DOUBT = 0.05
# Rounding to 16 bits can move the few numbers of a small gradient all one way, by this much.
_ROUNDED_ALIKE = 0.008
_LOSS_ROUNDING, _UNLIKELY_BY_CHANCE = 2e-7, 1000
_NOT_ADDITIVE = (
    "the loss depends on which samples share a batch, as a contrastive loss with in-batch negatives does, or a sum "
    "of means over different counts. So one process with all the samples cannot take the ranks' step"
)


@dataclass
class Cause:
    kind: Literal["none", "rate", "sum", "factor", "counts", "clipping", "parameters", "gathering", "unaveraged"]
    """The first three are no fault: a factor may be made up for by the learning rate, or come from a summed loss."""
    factor: float = 1.0
    names: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    """The weight of each rank's samples in the ranks' gradient."""
    right_shares: list[float] = field(default_factory=list)
    """And in one process's."""

    @property
    def is_a_fault(self) -> bool:
        return self.kind not in ("none", "rate", "sum")


class Diagnosis:
    """Of one step. `number` counts from 0."""

    def __init__(self, experiments: Experiments, number: int, ranks: Step, one: Step) -> None:
        self._experiments, self._ranks, self._one = experiments, ranks, one
        self._round, self._place = divmod(number, experiments.steps_in_a_round)
        self._world, self._tolerance = experiments.world, max(ranks.tolerance, one.tolerance)

    def _is(self, number: float, right: float) -> bool:
        return math.isclose(number, right, rel_tol=3 * self._tolerance)

    def _agree(self, vector: Vector, right: Vector) -> bool:
        return not vector.differing(right, self._tolerance)

    def cause(self) -> Cause:
        """Raises NotComparable, or RunWanted."""
        ranks, one = self._ranks, self._one
        factor = ranks.gradient.along(one.gradient)
        is_parallel = factor > 0 and self._agree(ranks.gradient, one.gradient.times(factor))
        unclipped = factor * one.clipped_to / ranks.clipped_to
        is_hidden = self._is_neat(unclipped) and not self._is(unclipped, 1)
        if is_parallel and not is_hidden and (self._is(factor, 1) or abs(factor - 1) < _ROUNDED_ALIKE):
            return self._of_a_written_batch_size() or Cause("none")
        if not one.first.is_served:
            raise NotComparable(self._unexplained())
        if is_parallel and ranks.has_own_norms and ranks.is_clipped:
            return Cause("clipping")
        if is_parallel and self._is(unclipped, 1):
            # Only the clipping differs. A limit that follows the number of ranks is a choice, as such a rate is.
            if [limit for _, limit in ranks.first.clips] != [limit for _, limit in one.first.clips]:
                return Cause("none")
            return Cause("clipping", ranks.norms[0] / one.norms[0])
        if is_parallel:
            return self._of_a_factor(unclipped)
        if cause := self._of_shards() or self._of_parameters() or self._of_shares():
            return cause
        raise NotComparable(self._unexplained())

    def _unexplained(self, has_trials: bool = True) -> str:
        return what_differed(self._ranks, self._one, has_trials)

    def _is_neat(self, factor: float) -> bool:
        """Whether it can come from the number of ranks or of nodes."""
        whole = max(factor, 1 / factor) if factor > 0 else math.inf
        return whole < self._world**2 + 1 and self._is(whole, round(whole)) and not self._world**2 % round(whole)

    def _trials(self, *ranks: tuple[int, ...], is_first_batch_only: bool = False) -> list[Step | None]:
        wanted = [Trial(round=self._round, ranks=each, is_first_batch_only=is_first_batch_only) for each in ranks]
        steps = (each and each.named_as(self._ranks) for each in self._experiments.trials(wanted, self._place))
        return [each if each and each.is_usable else None for each in steps]

    def _growth(self) -> tuple[float, float]:
        """Of one process's gradient when each sample is there twice, as it is stepped on and as backward left it."""
        (twice,), once = self._trials(2 * tuple(range(self._world))), self._one
        if twice is None:
            return math.nan, math.nan
        growth = twice.gradient.along(once.gradient)
        if not self._agree(twice.gradient, once.gradient.times(growth)):
            return math.nan, math.nan
        return growth * once.clipped_to / twice.clipped_to, growth * once.first.kept / twice.first.kept

    def _is_made_up_for(self, factor: float) -> bool:
        own, other = self._ranks.first.learning_rate, self._one.first.learning_rate
        return bool(factor > 1 and own and other and self._is(factor * own, other))

    def _of_a_written_batch_size(self) -> Cause | None:
        """A sum over one rank's batch size grows with the batch that one process is given, and so hides a factor."""
        one, factor = self._one.first, 1 / self._one.first.own_share
        is_by_own_size = one.own_size > 1 and self._is(one.divisor, one.own_size * len(one.losses))
        if self._round or not is_by_own_size or not self._is(factor, self._world) or not self._is(self._growth()[0], 2):
            return None
        return Cause("rate" if self._is_made_up_for(factor) else "factor", factor)

    def _of_a_factor(self, factor: float) -> Cause:
        world, one = self._world, self._one.first
        are_counted = [any(each.losses) for each in self._ranks.sketches]
        if not all(are_counted) and self._is(factor, sum(are_counted) / world):
            right = [each / sum(are_counted) for each in are_counted]
            return Cause("counts", shares=[1 / world] * world, right_shares=right)
        if self._is_made_up_for(factor):
            return Cause("rate", factor)
        if self._is(factor, world) and len(one.losses) == 1:
            if self._is(one.kept * world, self._one.clipped_to):
                return Cause("none")  # The job divides by this cluster's size even in one process.
        if self._is(factor, world) or (self._is(factor, world**-2) and not self._is(factor, one.own_share)):
            return Cause("factor", factor)
        stepped, raw = self._growth()
        # A sum that is clipped by hand stays as long, and so does one that is then divided by a count.
        if self._is(stepped, 1) and (self._is_neat(factor) or (self._is(raw, 1) and 1 / world < factor < world)):
            return Cause("factor", factor)
        if self._is(stepped, 2):
            if one.divisor <= len(one.losses) and self._is(factor, 1 / world):
                return Cause("sum", factor)
            # The sum is divided by a constant, which fits the batch that one process draws by itself.
            if self._is(factor, one.own_share):
                return Cause("none", factor)
            if self._is(factor, 1 / world) and one.own_share == 1:
                return Cause("factor", factor)
        raise NotComparable(self._unexplained())

    def _of_shards(self) -> Cause | None:
        """Each rank may have scaled its own shard."""
        shards = [each for each in self._ranks.shards if each.norm]
        if len(shards) < 2 or self._one.gradient.dimensions <= len(shards):
            return None
        scales, nearest = fit(self._one.gradient, shards)
        gap = self._ranks.gradient.distance(self._one.gradient)
        is_real = gap > max(_ROUNDED_ALIKE, 10 * nearest.distance(self._one.gradient))
        return Cause("clipping") if is_real and min(scales) > 0 and self._agree(nearest, self._one.gradient) else None

    def _of_parameters(self) -> Cause | None:
        """Some parameters may have a factor of their own, or no gradient."""
        actual, right = (each.gradient.times(1 / each.clipped_to) for each in (self._ranks, self._one))
        names = actual.differing(right, self._tolerance)
        factors = {name: actual.of(name).along(right.of(name)) for name in names}
        scaled = Vector({name: right.of(name).times(factors.get(name, 1))[name] for name in right})
        is_neat = all(each == 0 or (self._is_neat(each) and not self._is(each, 1)) for each in factors.values())
        if not names or not is_neat or not actual.norm or not self._agree(actual, scaled):
            return None
        if not self._is(self._growth()[0], 1):
            return None
        first = factors[names[0]]
        return Cause("parameters", first if all(self._is(each, first) for each in factors.values()) else 1.0, names)

    def _alone(self, is_first_batch_only: bool = False) -> list[Step]:
        """Each rank's samples, repeated up to the size of the whole batch, so that the job's constants still fit."""
        each_alone = ((rank,) * self._world for rank in range(self._world))
        steps = self._trials(*each_alone, is_first_batch_only=is_first_batch_only)
        if not all(steps):
            raise NotComparable(self._unexplained(has_trials=False))
        return [each for each in steps if each]

    def _mixture(self, whole: Step, parts: list[Step]) -> tuple[list[float], list[float]] | None:
        """The weights that make `whole` a mean of `parts`, and what each part is to be multiplied by before that."""
        if whole.gradient.dimensions <= len(parts):
            return None
        steps = [whole, *parts]
        for kept in ([each.clipped_to for each in steps], [each.first.kept for each in steps]):
            target, *vectors = (each.gradient.times(1 / (left or 1)) for each, left in zip(steps, kept, strict=True))
            weights, nearest = fit(target, vectors)
            are_all_in = all(weight > 0 for weight, each in zip(weights, vectors, strict=True) if each.norm)
            if are_all_in and abs(sum(weights) - 1) < self._tolerance / 3 and self._agree(nearest, target):
                return weights, [1 / (left or 1) for left in kept[1:]]
        return None

    def _are_even(self, weights: list[float]) -> bool:
        return self._is(min(weights), max(weights))

    def _of_shares(self) -> Cause | None:
        """The ranks' gradient may be another mean of the gradients on each rank's samples than one process's is."""
        ranks, one, alone = self._ranks, self._one, self._alone()
        weights, nearest = fit(ranks.gradient, [each.gradient for each in alone])
        gap = ranks.gradient.distance(one.gradient)
        is_rebuilt = self._agree(nearest, ranks.gradient) and 10 * nearest.distance(ranks.gradient) < gap
        is_rebuilt = is_rebuilt and sum(weights) > 0 and ranks.gradient.dimensions > len(alone)
        mixture = self._mixture(one, alone)
        if is_rebuilt and mixture:
            right, scales = mixture
            shares = _shares([weight / scale for weight, scale in zip(weights, scales, strict=True)])
            is_by_hand = self._are_even(weights) and not self._are_even(scales) and self._is_as_long(alone)
            if (ranks.has_own_norms and ranks.is_clipped) or (is_by_hand and not ranks.norms):
                return Cause("clipping")
            return Cause("counts", shares=shares, right_shares=right)
        if is_rebuilt and len(one.first.losses) > 1 and (cause := self._of_each_batch(weights, alone)):
            return cause
        if mixture and self._have_the_ranks_losses(alone) and not ranks.first.has_comm_hook:
            scaled = one.gradient.times(ranks.gradient.along(one.gradient))
            if ranks.gradient.differing(scaled, _BEYOND_DOUBT + self._tolerance) and self._is(self._growth()[0], 1):
                return Cause("parameters", names=ranks.gradient.differing(one.gradient, self._tolerance))
        if mixture and not ranks.gradient.differing(one.gradient, _NOISE):
            return Cause("none")
        if not mixture and is_rebuilt:
            raise NotComparable(_NOT_ADDITIVE)
        return None if mixture else self._of_gathered_outputs(alone)

    def _of_gathered_outputs(self, alone: list[Step]) -> Cause | None:
        """A loss that spans the ranks' samples is one process's, and part of its gradient never gets back to them."""
        ranks, one = self._ranks, self._one
        losses = [each.losses[0] or 0.0 for each in ranks.sketches if len(each.losses) == len(one.first.losses) == 1]
        others = [loss for each in alone for loss in each.first.losses if loss]
        is_left_alone = self._is(one.first.kept, one.clipped_to) and not ranks.first.has_comm_hook
        if len(losses) < self._world or not is_left_alone or not others or not (right := one.first.losses[0]):
            return None
        # An untrained model can have much the same loss on any samples, and then equal losses show nothing.
        gap = max(abs(sum(losses) / self._world / right - 1), _LOSS_ROUNDING)
        if gap > self._tolerance / 10 or (max(others) - min(others)) / abs(right) < _UNLIKELY_BY_CHANCE * gap:
            return None
        if not ranks.gradient.differing(one.gradient, _BEYOND_DOUBT + self._tolerance):
            return None
        return Cause("gathering", names=ranks.gradient.differing(one.gradient, self._tolerance))

    def _is_as_long(self, alone: list[Step]) -> bool:
        """Whether what shortened the gradients after the backward pass was a limit."""
        norms = [each.first.norm for each in alone if each.first.kept < 1 - self._tolerance]
        return bool(norms) and self._are_even(norms)

    def _of_each_batch(self, weights: list[float], alone: list[Step]) -> Cause | None:
        """Under accumulation each batch has weights of its own, so they show only in one batch at a time."""
        first_alone = self._alone(is_first_batch_only=True)
        (whole,) = self._trials(tuple(range(self._world)), is_first_batch_only=True)
        if not whole or not (mixture := self._mixture(whole, first_alone)) or self._are_even(mixture[0]):
            return None
        shares = _shares([weight * each.clipped_to for weight, each in zip(weights, alone, strict=True)])
        return Cause("counts", shares=shares, right_shares=mixture[0])

    def _have_the_ranks_losses(self, alone: list[Step]) -> bool:
        """Up to a whole factor."""
        pairs = [(own.losses, each.first.losses) for own, each in zip(self._ranks.sketches, alone, strict=True)]
        if any(not own or len(own) != len(other) or not all([*own, *other]) for own, other in pairs):
            return False
        ratios = [(a or 0.0) / (b or 1.0) for own, other in pairs for a, b in zip(own, other, strict=True)]
        return math.isclose(min(ratios), max(ratios), rel_tol=self._tolerance / 10) and self._is_neat(ratios[0])


def _shares(weights: list[float]) -> list[float]:
    return [each / (sum(weights) or 1) for each in weights]

"""The samples behind a published value, on one rank and on several, and whether they are one set."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from distlab.checks.evaluation.timeline import Evaluation, Publication, Timeline

OTHER_SAMPLES = (
    "one rank does not evaluate the same samples as several do, so they are random or made by each rank; "
    "evaluate one fixed set that the ranks divide"
)
OTHER_OUTPUTS = (
    "a sample's output is not the same on one rank as on several, although the weights were set to the same values; "
    "the model may be split by hand, keep a state, or mix the samples of a batch"
)
# More rows than this in a call without a loader are data, and fewer are a look at shapes or a sample of text.
_ROWS_OF_A_GLANCE = 2
_ALTERED_SHARE = 0.25


@dataclass
class Shares:
    """One evaluation, as a single rank made it and as each of several did."""

    whole: Evaluation
    parts: dict[int, Evaluation]
    world: int

    @cached_property
    def _once(self) -> Counter[str]:
        return Counter(self.whole.samples)

    @cached_property
    def _together(self) -> Counter[str]:
        return Counter(sample for part in self.parts.values() for sample in part.samples)

    @property
    def size(self) -> int:
        return len(self.whole.samples)

    @property
    def sizes(self) -> list[int]:
        return [len(self.parts[rank].samples) if rank in self.parts else 0 for rank in range(self.world)]

    @property
    def is_copied(self) -> bool:
        """Each rank that evaluates has the whole set."""
        return all(Counter(part.samples) == self._once for part in self.parts.values())

    @property
    def repeated(self) -> int:
        extra = self._together - self._once
        return 0 if self.is_copied else sum(times for sample, times in extra.items() if sample in self._once)

    @property
    def dropped(self) -> int:
        return (self._once - self._together).total()

    @property
    def is_rough(self) -> bool:
        return any(call.is_rough for call in self.whole.calls)

    @property
    def is_combined(self) -> bool:
        return any(part.combined for part in self.parts.values())

    @property
    def is_gathered(self) -> bool:
        """Whether the ranks combined more than a few numbers, such as their predictions."""
        return any(not each for part in self.parts.values() for each in part.combined)

    @cached_property
    def reduced(self) -> list[tuple[float, ...]]:
        """For each number that the ranks combined: what each of them gave."""
        calls = zip(*(part.combined for part in self.parts.values()), strict=False)
        return [values for given in calls for values in zip(*given, strict=False)]

    @cached_property
    def why_incomparable(self) -> str | None:
        if not self._is_one_set() or self._is_altered():
            return OTHER_SAMPLES
        return None if self._has_one_model() else OTHER_OUTPUTS

    def _is_one_set(self) -> bool:
        if not self._once:
            return False
        if self.is_copied or self._once == self._together:
            return True
        batch = max(size for each in (self.whole, *self.parts.values()) for size in each.batches or [0])
        unknown = sum(times for sample, times in self._together.items() if sample not in self._once)
        loader = self.whole.loader
        if loader and (loader.drawing == "independent" or not (self.whole.is_finished or self.size == loader.size)):
            return False
        if (
            loader
            and loader.size
            and all(each.loader and each.loader.size == loader.size for each in self.parts.values())
        ):
            # Only the samplers differ. One rank may have dropped a last batch that the others have.
            return unknown <= max(0, loader.size - self.size) < batch
        # Random draws from a small set both repeat and miss some of it, as do ranks that each make the same few.
        if unknown or (self.repeated and self.dropped):
            return False
        is_slight = self.repeated + self.dropped < self.world * batch and 2 * self.dropped < self.size
        is_strided = all(part.samples == self.whole.samples[rank :: self.world] for rank, part in self.parts.items())
        step = math.ceil(self.size / self.world)
        is_cut = all(part.samples == self.whole.samples[rank * step :][:step] for rank, part in self.parts.items())
        return is_slight or is_strided or is_cut

    def _is_altered(self) -> bool:
        """Whether the job adds noise to what it has loaded. Rows that are padded batch by batch differ anyway."""
        everyone = (self.whole, *self.parts.values())
        if len({width for each in everyone for width in each.widths}) != 1:
            return False
        if any(len(each.inputs) != len(each.samples) for each in everyone):
            return False
        known, rows = set(self.whole.inputs), [row for part in self.parts.values() for row in part.inputs]
        unloaded = sum(times for sample, times in self._together.items() if sample not in self._once)
        return sum(row not in known for row in rows) - unloaded > _ALTERED_SHARE * len(rows)

    def _has_one_model(self) -> bool:
        everyone = (self.whole, *self.parts.values())
        if not all(call.is_held for each in everyone for call in each.calls):
            return False
        own, tolerance = self.whole.answers, 0.05 if self.is_rough else 0.001
        alike = [
            math.isclose(size, own[row], rel_tol=tolerance, abs_tol=1e-4)
            for part in self.parts.values()
            for row, size in part.answers.items()
            if row in own
        ]
        return sum(alike) >= 0.9 * len(alike)


def _behind(timeline: Timeline, publication: Publication) -> list[Evaluation]:
    """The evaluations that a value may come from: those of the last pause in training before it."""
    begun = timeline.evaluations[: publication.evaluations]
    latest = {each.identity: each for each in begun if each.trainings == begun[-1].trainings}.values()
    return [each for each in latest if each.loader or max(each.batches, default=0) > _ROWS_OF_A_GLANCE] or [*latest]


def _counterpart(own: Evaluation, publisher: Timeline, other: Timeline) -> Evaluation | None:
    mine, theirs = ([each for each in t.evaluations if each.identity == own.identity] for t in (publisher, other))
    if len(mine) != len(theirs):
        mine, theirs = ([each for each in alike if each.trainings == own.trainings] for alike in (mine, theirs))
    return theirs[mine.index(own)] if len(mine) == len(theirs) else None


def shares_behind(
    single: Timeline, alone: Publication, ranks: dict[int, Timeline], publisher: int, together: Publication, world: int
) -> list[Shares]:
    """Empty if the two runs' evaluations cannot be lined up."""
    wholes, own = _behind(single, alone), _behind(ranks[publisher], together)
    if len(wholes) != len(own):
        return []
    found = []
    for whole, part in zip(wholes, own, strict=True):
        parts = {rank: _counterpart(part, ranks[publisher], other) for rank, other in ranks.items()}
        found.append(Shares(whole, {rank: each for rank, each in parts.items() if each}, world))
    return found

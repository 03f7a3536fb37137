"""The note about a logged training loss that is one rank's alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from distlab.checks.evaluation.comparing import is_near
from distlab.checks.evaluation.timeline import Publication, Timeline
from distlab.checks.naming_ranks import at
from distlab.history.history import History
from distlab.history.result import Note

_MOST_LOOKED_AT = 20


def note_on_training_loss(history: History, ranks: dict[int, Timeline]) -> Iterator[Note]:
    first, *others = ranks.values()
    others = [each for each in others if len(each.losses) == len(first.losses)]
    for key, whole_series in first.series.items() if others else ():
        series = [each for each in whole_series if each.backwards][:_MOST_LOOKED_AT]
        if not series or any(key in each.series for each in others) or series[0].value.precision > 0.001:
            continue
        for is_a_mean in (False, True):
            own, *theirs = (_losses_at(each, series, is_a_mean) for each in (first, *others))
            means = [math.fsum(each) / len(each) for each in zip(own, *theirs, strict=True)]
            if _matches(series, own) and not _matches(series, means):
                rank, where = first.actor.rank or 0, at(history.source(series[0].stack))
                message = (
                    f"the training loss that is published{where}, as {key.name}, is rank {rank}'s alone; "
                    "average it over the ranks for that of the whole batch"
                )
                yield Note(kind="own-training-loss", message=message, job=first.actor.job, ranks=[rank])
                return


def _losses_at(timeline: Timeline, series: Sequence[Publication], is_a_mean: bool) -> list[float]:
    """At each publication: the last loss, or the mean of those since the one before."""
    found, start = [], 0
    for each in series:
        losses = timeline.losses[start if is_a_mean else each.backwards - 1 : each.backwards]
        numbers = [loss for loss in losses if loss is not None and math.isfinite(loss)]
        found.append(math.fsum(numbers) / len(numbers) if numbers else math.nan)
        start = each.backwards
    return found


def _matches(series: Sequence[Publication], losses: list[float]) -> bool:
    pairs = zip(series, losses, strict=True)
    return all(is_near(each.value.number, loss, each.value.precision) for each, loss in pairs)

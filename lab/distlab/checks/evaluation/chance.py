"""Tells a result from a noisy number, such as a time, that has so few digits that it passes for one by chance."""

from __future__ import annotations

import math

from distlab.checks.evaluation.comparing import Pair, is_near
from distlab.checks.evaluation.timeline import Timeline
from distlab.checks.evaluation.values import Value

BEYOND_ROUNDING = 1.5
"""In units of the last digit. A steady time that lies between two digits shows now one, now the other."""
FEW_UNITS, MANY_UNITS = 10, 1000
# Noise that spreads over N units comes back to one value about once in N runs.
_REPEATS = ((MANY_UNITS, 0), (100, 2), (FEW_UNITS, 3), (0, 6))


def in_units(distance: float, precision: float) -> float:
    """Of a value's last digit."""
    return abs(distance) / (2 * precision) if precision and not math.isnan(distance) else math.inf


def _counterparts(pair: Pair, other: Timeline | None) -> list[Value]:
    """What another run on one rank has where this one has the value. Empty if the runs cannot be lined up."""
    own, theirs = pair.single.series[pair.key], other.series.get(pair.key, []) if other else []
    both = zip(own, theirs, strict=True) if len(own) == len(theirs) else ()
    return [b.value for a, b in both if a.evaluations and a.is_fresh == pair.alone.is_fresh and _is_it(pair, a.value)]


def _is_it(pair: Pair, value: Value) -> bool:
    return is_near(pair.expected, value.number, tolerance=1e-6)


def _values(pair: Pair, other: Timeline | None) -> list[Value]:
    return [each.value for each in other.series.get(pair.key, ()) if each.evaluations] if other else []


def units_moved(pair: Pair, other: Timeline | None) -> float:
    values = _counterparts(pair, other) or _values(pair, other)
    # A stored 0.5 may have more digits than it shows.
    moves = (in_units(each.number - pair.expected, min(pair.precision, each.precision)) for each in values)
    return min(moves, default=0.0)


def recurs(pair: Pair, other: Timeline | None) -> bool:
    """Each time: among the values of many epochs, one may match by chance."""
    if values := _counterparts(pair, other):
        return all(_is_it(pair, each) for each in values)
    return any(_is_it(pair, each) for each in _values(pair, other))


def spread(pair: Pair, moved: float) -> float:
    """Over how many units it would range if it were noise. One slow run can move a time by more than its size."""
    return min(moved, in_units(pair.expected, pair.precision))


def repeats_for(units: float) -> int:
    """How many more runs it takes until chance is about one in a thousand."""
    return next(repeats for least, repeats in _REPEATS if units >= least)


def varies_before_evaluating(pair: Pair, disturbed: Timeline) -> bool:
    """Whether it is on a line of training's progress, and differed there while the two runs were still the same."""
    if pair.alone.is_fresh or not pair.alone.value.line:
        return False
    own, theirs = (
        [
            each.value.number
            for key, series in timeline.series.items()
            if (key.source, key.name) == (pair.key.source, pair.name)
            for each in series
            if not each.evaluations and each.stack == pair.alone.stack
        ]
        for timeline in (pair.single, disturbed)
    )
    return any(math.isfinite(a) and not is_near(a, b) for a, b in zip(own, theirs, strict=False))

"""What the report plots: each published value beside the right one."""

from __future__ import annotations

import math
from typing import NamedTuple

from distlab.checks.metrics.values import Value
from distlab.history.result import Comparison

MOST_POINTS = 500


class Point(NamedTuple):
    actual: Value
    expected: float
    is_right: bool


def comparison(label: str, points: list[Point]) -> Comparison:
    """A long series keeps its two ends and one point of each stretch between, a wrong one if there is any."""
    kept = list(range(len(points)))
    if len(points) > MOST_POINTS:
        inner = kept[1:-1]
        stride = math.ceil(len(inner) / (MOST_POINTS - 2))
        stretches = (inner[start : start + stride] for start in range(0, len(inner), stride))
        kept = [0, *(min(stretch, key=lambda index: points[index].is_right) for stretch in stretches), kept[-1]]
    has_steps = len(points) == 1 or all(point.actual.step is not None for point in points)
    return Comparison(
        label=label,
        steps=[finite(points[index].actual.step) if has_steps else index for index in kept],
        actual=[finite(points[index].actual.number) for index in kept],
        expected=[finite(points[index].expected) for index in kept],
        wrong=sum(not point.is_right for point in points),
    )


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None

"""A gradient as the sketches of its parameters, and the little linear algebra that comparing them takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from distlab.protocol.gradients import SKETCH_WIDTH

# A parameter whose gradient is zero but for rounding, such as the bias of attention's keys, has no relative error.
_FLOOR = 0.01
_DEPENDENT = 1e-5


class Vector(dict[str, list[float]]):
    """By parameter. One that is absent is zero."""

    def dot(self, other: Vector) -> float:
        return math.fsum(
            a * b for name in self.keys() & other.keys() for a, b in zip(self[name], other[name], strict=True)
        )

    @property
    def norm(self) -> float:
        return math.sqrt(self.dot(self))

    @property
    def dimensions(self) -> int:
        return sum(each != 0 for sketch in self.values() for each in sketch)

    def times(self, factor: float) -> Vector:
        return Vector({name: [factor * each for each in sketch] for name, sketch in self.items()})

    def plus(self, other: Vector, factor: float = 1.0) -> Vector:
        zero = [0.0] * SKETCH_WIDTH
        return Vector(
            {
                name: [a + factor * b for a, b in zip(self.get(name, zero), other.get(name, zero), strict=True)]
                for name in {**self, **other}
            }
        )

    def of(self, name: str) -> Vector:
        return Vector({name: self[name]} if name in self else {})

    def along(self, other: Vector) -> float:
        """The multiple of `other` that comes closest."""
        return self.dot(other) / (other.dot(other) or math.inf)

    def distance(self, right: Vector) -> float:
        """Relative to `right`."""
        return self.plus(right, -1).norm / (right.norm or self.norm or 1.0)

    def differing(self, right: Vector, tolerance: float) -> list[str]:
        """The parameters that are further than that from `right`'s, each by its own size."""
        gap, floor = self.plus(right, -1), _FLOOR * right.norm
        return [name for name in gap if gap.of(name).norm > tolerance * (right.of(name).norm + floor)]


class Fit(NamedTuple):
    weights: list[float]
    nearest: Vector


def fit(target: Vector, parts: Sequence[Vector]) -> Fit:
    """The weighted sum of `parts` that is nearest to `target`. A part that earlier ones make up gets no weight."""
    axes: list[tuple[Vector, list[float]]] = []
    for place, part in enumerate(parts):
        axis, recipe = part, [float(each == place) for each in range(len(parts))]
        for earlier, its_recipe in axes:
            overlap = axis.along(earlier)
            axis, recipe = axis.plus(earlier, -overlap), _add(recipe, its_recipe, -overlap)
        if axis.norm > _DEPENDENT * part.norm:
            axes.append((axis, recipe))
    weights, nearest = [0.0] * len(parts), Vector()
    for axis, recipe in axes:
        amount = target.plus(nearest, -1).along(axis)
        weights, nearest = _add(weights, recipe, amount), nearest.plus(axis, amount)
    return Fit(weights, nearest)


def _add(one: list[float], other: list[float], factor: float) -> list[float]:
    return [a + factor * b for a, b in zip(one, other, strict=True)]

"""Values of `parametrize` that cannot be pickled, such as lambdas. A rank takes them from its own copy of the mark."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def listed_values(holders: Iterable[object]) -> Iterator[Any]:
    """All that the marks of a module, its classes and a function list, in an order that every process agrees on."""
    for holder in holders:
        marks = getattr(holder, "pytestmark", [])
        for mark in marks if isinstance(marks, list | tuple) else [marks]:
            if mark.name == "parametrize":
                rows = mark.args[1] if mark.args[1:] else mark.kwargs.get("argvalues")
                # A generator is spent by now, and a set has another order in another process.
                yield from _flattened(rows) if isinstance(rows, list | tuple) else ()


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _flattened(each)
    elif type(value).__name__ == "ParameterSet":
        yield from _flattened(value.values)
    else:
        yield value

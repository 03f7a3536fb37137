"""Empty cells and nulls. pandas writes NaN so, and so does a logger that has no value for a row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from distlab.readers.base import Sample


class Row(NamedTuple):
    place: str
    """Such as "line 3"."""
    has_value: bool
    filled: frozenset[object]
    """The columns or keys that hold something."""
    step: float | None = None


def blanks_among(rows: Sequence[Row], subject: str) -> Iterator[Sample]:
    """A remark on the blanks that may be NaN, if there are any. Its `blanks` says how they lie."""
    companions = frozenset[object]().union(*(row.filled for row in rows if row.has_value))
    # A row that holds what never comes with the value is about other metrics.
    rows = [row for row in rows if row.filled <= companions]
    blanks = [row for row in rows if not row.has_value]
    if not blanks or len(blanks) == len(rows):
        return
    # A row with nothing in it at all may only be spacing.
    held = [row for row in rows if row.has_value or row.filled or len(companions) == 1]
    places = [index for index, row in enumerate(held) if row.has_value]
    gaps = [after - before for before, after in pairwise(places)]
    if len(held) - 1 - places[-1] >= max(gaps, default=places[0] + 1):
        how, first = "at-end", held[places[-1] + 1]
    elif gaps.count(1) * 2 >= len(gaps) > gaps.count(1) or gaps == [2] == [len(held) - 1]:
        how, first = "between", next(row for row in held[places[0] :] if not row.has_value)
    else:
        how, first = "regular", blanks[0]
    detail = f"{subject} is empty in {len(blanks)} of {len(rows)} rows, as on {first.place}"
    yield {"blanks": how, "detail": detail, "holes": _holes(held)}


def _holes(rows: Sequence[Row]) -> list[float]:
    """The steps of the blanks that no pace of logging explains.

    Loggers add the first steps and the last to their pace, so it takes other neighbours to show that it is every row.
    """
    blanks = [index for index, row in enumerate(rows) if not row.has_value]
    neighbours = [index for index in range(1, len(rows) - 2) if rows[index].has_value and rows[index + 1].has_value]
    if not (blanks and neighbours) or len(blanks) * 3 >= len(rows) or (len(blanks) > 1 and neighbours[-1] < blanks[0]):
        return []
    steps = (rows[index].step for index in blanks)
    return [step for step in steps if step is not None]

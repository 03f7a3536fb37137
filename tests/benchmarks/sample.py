"""One round of one measure."""

from typing import NamedTuple


class Sample(NamedTuple):
    name: str
    value: float
    unit: str
    baseline: float | None
    """None for a figure that has a limit of its own, and is no ratio."""
    limit: float

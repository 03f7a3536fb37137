"""What the probe of `evaluation` adds to the training journal, which puts it in order with batches, calls and steps."""

from __future__ import annotations

from distlab.protocol.message import kinds_in
from distlab.protocol.training import Record


class Published(Record):
    site: int
    is_in_loop: bool = False
    """The `for` loop over the loader that was last drawn from was still running."""


class Printed(Published):
    line: str


class Wrote(Published):
    """Whole lines of a text file, or its unfinished last one."""

    path: str
    opening: int
    """Counts the files that the process opened."""
    appends: bool = False
    text: str


class Logged(Published):
    logger: str
    values: dict[str, float]


class Answered(Record):
    """In an experiment: the call of a model has returned. It follows that call's `Call`."""

    place: int
    """A digest of the stack and the modes, which is the same in another run."""
    sizes: list[float] = []
    """The mean magnitude of each row that its last layer gave."""
    is_rough: bool = False
    """It computes with 16 bits or fewer."""
    is_held: bool = True
    """False if its weights are kept where the probe cannot set them."""


class Combined(Record):
    """In an experiment: the process took part in a reduction or a gathering, outside any model."""

    values: list[float] = []
    """What it gave, if that was a few numbers."""


KINDS = kinds_in([Printed, Wrote, Logged, Answered, Combined], Record)

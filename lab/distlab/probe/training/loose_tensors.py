"""Finds a trained tensor that is in no module, by its place in the optimizer that first had it."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import Any

# A job may fit a tensor to each batch and keep them all, and must not pay for all of them at every step.
_MOST_OPTIMIZERS = 16
# The table's own reference, and the argument of `getrefcount`.
_REFERENCES_OF_OURS = 2


class Finder:
    """It remembers the tensors, since the job may hand them to a new optimizer.

    The collector frees the old one at a different moment on each rank, and the ranks must still follow the same models.
    A weak reference would not do: torch refuses to swap a tensor that has one.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._remembered: dict[tuple[int, int], Any] = {}
        if len(_recent) == _MOST_OPTIMIZERS:
            _recent.popleft()._remembered.clear()
        _recent.append(self)

    def find(self, group: int, place: int) -> Any:
        if (optimizer := self._optimizer()) is None:
            return self._remembered.get((group, place))
        groups = getattr(optimizer, "param_groups", ())
        tensor = next(iter(groups[group]["params"][place:]), None) if group < len(groups) else None
        if self in _recent:
            self._remembered[group, place] = tensor
        return tensor

    def release_unused(self) -> None:
        for key in list(self._remembered) if self._optimizer() is None else ():
            if sys.getrefcount(self._remembered[key]) <= _REFERENCES_OF_OURS:
                del self._remembered[key]


_recent: deque[Finder] = deque()


def release_unused() -> None:
    """Lets go of the tensors that the job has dropped."""
    for finder in _recent:
        finder.release_unused()


def forget() -> None:
    _recent.clear()

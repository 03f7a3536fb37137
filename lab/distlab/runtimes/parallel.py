"""Many calls of an engine or a server at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from distlab.base.interrupts import uninterrupted

Item = TypeVar("Item")
Value = TypeVar("Value")
WORKERS = 16


def in_parallel(action: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Returns or raises only when no call is under way, so that what follows can clean up after them all."""
    pool = ThreadPoolExecutor(WORKERS)
    try:
        with uninterrupted():
            results = pool.map(action, items)
        return list(results)
    finally:
        with uninterrupted():
            pool.shutdown(cancel_futures=True)

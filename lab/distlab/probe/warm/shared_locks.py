"""Gives each fork its own copies of the `multiprocessing` locks that libraries made as they were imported.

Such a lock is shared with every fork, so a rank that is killed while it holds one would stop the ranks of later runs.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

_locks: list[tuple[Any, int]] = []
"""Each with its value."""
_conditions: list[Any] = []


def find() -> None:
    """Among the objects that are not frozen yet."""
    if (synchronize := sys.modules.get("multiprocessing.synchronize")) is None:
        return
    for each in gc.get_objects():
        if issubclass(type(each), synchronize.SemLock) and "_semlock" in vars(each):
            _locks.append((each, each._semlock._get_value()))
        elif issubclass(type(each), synchronize.Condition):
            _conditions.append(each)


def renew() -> None:
    for lock, value in _locks:
        old = lock._semlock
        # One with a name is for processes that are spawned, which find it by that.
        if old.name is None:
            lock._semlock = type(old)(old.kind, value, old.maxvalue, lock._make_name(), True)
            lock._make_methods()
    for condition in _conditions:
        condition._make_methods()

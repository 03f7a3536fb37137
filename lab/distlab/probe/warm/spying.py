"""Ways to see what libraries do while they are imported. Each ends with its block."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replacing(holder: object, name: str, value: object) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)


@contextlib.contextmanager
def on_calls(holder: object, name: str, note: Callable[..., object]) -> Iterator[None]:
    """`note` gets the arguments of each call first. A library that keeps the stand-in gets the function's answers."""
    original, is_on = getattr(holder, name), True

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if is_on:
            note(*args, **kwargs)
        return original(*args, **kwargs)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        with contextlib.suppress(AttributeError, TypeError):
            setattr(stand_in, attribute, getattr(original, attribute))
    vars(stand_in).update(getattr(original, "__dict__", {}), __wrapped__=original)
    with replacing(holder, name, stand_in):
        try:
            yield
        finally:
            is_on = False


@contextlib.contextmanager
def on_variables(note: Callable[[str], object], on_scan: Callable[[], object] = lambda: None) -> Iterator[None]:
    """`note` gets the name of each variable that is read. A copy of them all says nothing of that, and is a scan."""
    copier = (0, 0)

    def on_keys(_: object) -> None:
        nonlocal copier
        copier = id(caller := sys._getframe(2)), caller.f_lasti

    def on_look_up(_: object, key: object) -> None:
        caller = sys._getframe(2)
        is_copying = caller.f_code.co_name == "__iter__" or (id(caller), caller.f_lasti) == copier
        if isinstance(key, str | bytes) and not is_copying:
            note(os.fsdecode(key))

    kind = type(os.environ)
    with (
        on_calls(kind, "__getitem__", on_look_up),
        on_calls(kind, "keys", on_keys),
        on_calls(kind, "__iter__", lambda _: on_scan()),
    ):
        yield


@contextlib.contextmanager
def on_misses(note: Callable[[str], object]) -> Iterator[None]:
    """`note` gets the name of each top-level module that is looked for and not found."""

    class LastFinder:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> None:
            if path is None:
                note(name)

    sys.meta_path.append(LastFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(LastFinder)

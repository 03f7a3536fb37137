"""Hooks on torch's hottest paths, which `torch.compile` and the job's tracebacks must not notice."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from distlab.probe.patching import Owner, after_call, guarded, hide_frame, unnoticed
from distlab.protocol.training import PROBE_NAME

__all__ = ["OWNER", "Attached", "Function", "around", "hide_frame", "is_compiling", "shielded", "unnoticed"]

Value = TypeVar("Value")
Function = Callable[..., Any]

OWNER = Owner(PROBE_NAME)
"""Of the hooks that several checks share."""
is_compiling = torch.compiler.is_compiling
_set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
_without_overrides = torch._C.DisableTorchFunction


class _Waits:
    mode = 0
    """Whether the job has asked torch to warn of each wait for a GPU, or to refuse it. The probes must wait."""
    set_mode: Any = getattr(torch._C, "_cuda_set_sync_debug_mode", None)


def excuse_waits_for_gpus() -> None:
    if _Waits.set_mode:
        after_call(torch._C, "_cuda_set_sync_debug_mode", lambda _, mode: setattr(_Waits, "mode", mode))


def shielded(hook: Function) -> Function:
    """A hook that never raises, and that neither the compiler nor a tensor subclass of the job's sees."""
    hook = guarded(hook)

    def run(*args: Any) -> Any:
        compiler = _set_compiler(None)
        if mode := _Waits.mode:
            _Waits.set_mode(0)
        try:
            with _without_overrides():
                return hook(*args)
        finally:
            if mode:
                _Waits.set_mode(mode)
            _set_compiler(compiler)

    return unnoticed(run)


def around(holder: Any, name: str, before: Function, after: Function | None = None) -> None:
    """Calls `before(args, kwargs)`, and unless that gives None, `after(what it gave, result, error)`."""
    original, begin, end = getattr(holder, name), shielded(before), shielded(after or (lambda *_: None))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        begun = begin(args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if begun is not None:
                end(begun, None, error)
            hide_frame(error)
            raise
        if begun is not None:
            end(begun, result, None)
        return result

    setattr(holder, name, functools.update_wrapper(unnoticed(wrapper), original))


class Attached(Generic[Value]):
    """Facts about the job's objects, which need not be hashable and are not kept alive. Oldest first.

    Never attach to a tensor: torch refuses to swap one that has a weak reference.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def __setitem__(self, owner: object, value: Value) -> None:
        key, table = id(owner), self._by_id
        try:
            table[key] = (weakref.ref(owner, lambda _: table.pop(key, None)), value)
        except TypeError:
            return  # Such as a list.

    def get(self, owner: object) -> Value | None:
        entry = self._by_id.get(id(owner))
        return entry and entry[1]

    def items(self) -> list[tuple[Any, Value]]:
        return [(owner, value) for ref, value in self._by_id.copy().values() if (owner := ref()) is not None]

    def clear(self) -> None:
        self._by_id.clear()

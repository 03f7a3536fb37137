"""The one wrapper around each method of `ProcessGroup`, which tells the probes of a group's calls from Python.

These show what the flight recorder leaves out: reduce ops, roots, sends and receives.
"""

from __future__ import annotations

import time
from types import SimpleNamespace

from distlab.probe.patching import guarded, hide_frame, uncompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    from distlab.probe.torch.observer import Observer

    Around = Callable[[Any], Any]

# Under all the names that they have had.
REDUCTIONS = ("allreduce", "allreduce_coalesced", "reduce")
SCATTERED_REDUCTIONS = ("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base")
GATHERINGS = ("allgather", "all_gather_single", "_allgather_base", "gather", "gather_single", "scatter")
ALL_TO_ALL = ("alltoall", "alltoall_base", "all_to_all_single")
RECEIVES = ("recv", "recv_anysource")
_COLLECTIVES = (*REDUCTIONS, *SCATTERED_REDUCTIONS, *GATHERINGS, *ALL_TO_ALL, "broadcast", "barrier")

_wrapped = SimpleNamespace()
_listeners: dict[str, list[Callable[..., object]]] = {name: [] for name in (*_COLLECTIVES, "send", *RECEIVES)}


def listen(names: Iterable[str], listener: Callable[..., object]) -> None:
    """Has some methods call it first, with the group and their positional arguments. It must guard itself."""
    for name in names:
        _listeners[name].append(listener)


def beneath_listeners(group_class: type) -> object:
    """The holder of the methods that the wrappers call. A patch there changes a call after the listeners saw it."""
    return _wrapped if vars(_wrapped) else group_class


def wrappers(observer_if_started: Callable[[], Observer | None]) -> Iterator[tuple[str, Around]]:
    """The methods of `ProcessGroup`, each with what to put around it."""

    def on_collective(began_ns: int, group: Any, *args: Any, **kwargs: Any) -> None:
        if observer := observer_if_started():
            options = kwargs.get("opts", args[-1] if args else None)
            reduce_op = getattr(options, "reduceOp", None)
            name = None if reduce_op is None else reduce_op.op.name
            observer.collectives.note_call(group, began_ns, name, getattr(options, "rootRank", None))

    def on_send(_: int, group: Any, tensors: Any, dstRank: int, tag: int) -> None:
        if observer := observer_if_started():
            observer.collectives.note_transfer(group, True, tensors[0], int(dstRank), int(tag))

    def on_receive(_: int, group: Any, tensors: Any, srcRank: int | None, tag: int) -> None:
        if observer := observer_if_started():
            peer = None if srcRank is None else int(srcRank)
            observer.collectives.note_transfer(group, False, tensors[0], peer, int(tag))

    def on_receive_from_any(began_ns: int, group: Any, tensors: Any, tag: int) -> None:
        on_receive(began_ns, group, tensors, None, tag)

    hooks: dict[str, Callable[..., None]] = {"send": on_send, "recv": on_receive, "recv_anysource": on_receive_from_any}
    return ((name, _followed_by(name, hooks.get(name, on_collective))) for name in _listeners)


def _followed_by(name: str, hook: Callable[..., None]) -> Around:
    note, listeners, methods = guarded(hook), _listeners[name], vars(_wrapped)

    def around(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for listener in listeners:
                listener(*args)
            began_ns = time.time_ns()
            try:
                work = methods[name](*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            note(began_ns, *args, **kwargs)
            return work

        methods[name] = original
        return uncompiled(wrapper)

    return around

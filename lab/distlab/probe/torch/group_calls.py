"""Sees a group's calls from Python, for what the flight recorder leaves out: reduce ops, roots, sends and receives."""

from __future__ import annotations

import time

from distlab.probe.patching import guarded, hide_frame, uncompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from distlab.probe.torch.observer import Observer

    Around = Callable[[Any], Any]

_COLLECTIVES = """
    _allgather_base _reduce_scatter_base all_gather_single all_to_all_single allgather allreduce allreduce_coalesced
    alltoall alltoall_base barrier broadcast gather reduce reduce_scatter reduce_scatter_single scatter
"""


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

    for name in _COLLECTIVES.split():
        yield name, _followed_by(on_collective)
    yield "send", _followed_by(on_send)
    yield "recv", _followed_by(on_receive)
    yield "recv_anysource", _followed_by(lambda ns, group, tensors, tag: on_receive(ns, group, tensors, None, tag))


def _followed_by(hook: Callable[..., None]) -> Around:
    note = guarded(hook)

    def around(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            began_ns = time.time_ns()
            try:
                work = original(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            note(began_ns, *args, **kwargs)
            return work

        return uncompiled(wrapper)

    return around

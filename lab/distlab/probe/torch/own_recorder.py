"""Records gloo's collectives on torch 2.4 to 2.7, whose flight recorder knows only NCCL's.

Its entries have the flight recorder's form, and it too sees the calls of DDP's backward pass.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from distlab.probe.channel import MAX_FRAMES
from distlab.probe.patching import guarded, hide_frame
from distlab.probe.torch.dispatch import intercept
from distlab.probe.torch.flight_recorder import Entry

# Each operator's operation, and which argument holds what the rank gives.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "barrier": ("barrier", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "reduce_scatter_": ("reduce_scatter", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
}
_TYPE_NAMES = {
    "float16": "Half",
    "float32": "Float",
    "float64": "Double",
    "uint8": "Byte",
    "int8": "Char",
    "int32": "Int",
    "int64": "Long",
}


class OwnRecorder:
    has_forgotten = False

    def __init__(self) -> None:
        self.has_entries = False
        self.unfinished: str | None = None
        """The oldest operation that had not completed at the last reading."""
        self._entries: deque[Entry] = deque()
        self._under_way: deque[tuple[str, Any]] = deque()
        self._sequences = Counter[str]()
        self._lock = threading.RLock()

    def new_entries(self) -> list[Entry]:
        self._drop_completed()
        self.unfinished = next((operation for operation, _ in self._under_way.copy()), None)
        return [self._entries.popleft() for _ in range(len(self._entries))]

    def unread(self) -> int:
        return len(self._entries)

    def start_counting(self, group: str) -> None:
        """A new group may bear the name of one that was destroyed."""
        self._sequences[group] = 0

    def record(self, operation: str, given: Any, arguments: tuple[Any, ...], result: Any) -> None:
        torch = sys.modules["torch"]
        tensors, native = given if isinstance(given, list) else [given], torch._C._distributed_c10d
        group = native.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
        if not tensors or not _is_gloo(group, tensors[0].device):
            return
        name = group.group_name
        self._sequences[name] += 1
        self.has_entries = True
        self._entries.append(
            {
                "profiling_name": operation,
                "process_group": (name,),
                "collective_seq_id": self._sequences[name],
                "time_created_ns": time.time_ns(),
                "thread_id": str(threading.get_ident()),
                "input_sizes": [list(each.shape) for each in tensors],
                "input_dtypes": [_type_name(each.dtype) for each in tensors],
                "frames": _frames(sys._getframe(1)),
            }
        )
        self._drop_completed()
        # These make a stand-in for their work, which never says that it is complete. They wait in Python anyway.
        if operation != "reduce_scatter":
            self._under_way.append((operation, native.Work.unbox(result[-1] if isinstance(result, tuple) else result)))

    def _drop_completed(self) -> None:
        """A work keeps its tensors alive."""
        with self._lock:
            while self._under_way and self._under_way[0][1].is_completed():
                self._under_way.popleft()


_recorders: dict[int, OwnRecorder] = {}


def start() -> OwnRecorder:
    """This process's recorder. A fork inherits the operators' hooks, and none of the calls."""
    if not _recorders:
        for name, (operation, place) in _OPERATORS.items():
            intercept("c10d", name, _recording(operation, place))
    return _recorders.setdefault(os.getpid(), OwnRecorder())


def _recording(operation: str, place: int) -> Callable[..., Any]:
    record = guarded(OwnRecorder.record)

    def wrapper(operator: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = operator(*arguments)
        except BaseException as error:
            hide_frame(error)
            raise
        if recorder := _recorders.get(os.getpid()):
            record(recorder, operation, arguments[place], arguments, result)
        return result

    return wrapper


def _is_gloo(group: Any, device: Any) -> bool:
    try:
        return bool(group.group_name and group._get_backend(device).name() == "gloo")
    except RuntimeError:
        return False  # A group that a library built by hand has no name.


@functools.cache
def _type_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _TYPE_NAMES.get(name, name.capitalize())


def _frames(frame: FrameType | None) -> list[dict[str, Any]]:
    frames: list[dict[str, Any]] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        if "/distlab/probe/" not in frame.f_code.co_filename:
            frames.append(_frame(frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=4096)
def _frame(code: CodeType, line: int | None) -> dict[str, Any]:
    return {"filename": code.co_filename, "line": line or 0, "name": code.co_name}

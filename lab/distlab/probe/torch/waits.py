"""Tells from a thread's frames whether it is in a call of `torch.distributed`, and whether it means to give that up."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from itertools import takewhile
from types import FrameType

from distlab.probe import statements
from distlab.protocol.stacks import is_library

BACKWARD, FUTURE = "_engine_run_backward", "future_wait"
_WAITING_FILES = (
    "/torch/distributed/",
    "/torch/nn/parallel/distributed.py",
    "/torch/futures/",
    "/torch/_ops.py",
    "/distlab/probe/torch/process_group.py",
    "/distlab/probe/torch/group_calls.py",
    "/distlab/probe/torch/dispatch.py",
    "/distlab/probe/torch/own_recorder.py",
    "/distlab/probe/gpus/",
)
_WAITING_ON_THE_HOST = ("/threading.py", "/selectors.py", "/subprocess.py", "/socket.py", "/ssl.py")
_TAKE_A_TIMEOUT = ("wait", "store_wait", "barrier", "monitored_barrier")
# A longer timeout is a last resort, and no part of the job's plan.
SHORT_TIMEOUT_S = 60


def distributed_calls(frame: FrameType | None) -> list[FrameType]:
    """The innermost frames, for as long as they are `torch.distributed`'s. None of them if it is not there."""
    if frame is not None and frame.f_code.co_name == BACKWARD:
        return [frame]
    calls: list[FrameType] = []
    # torchrun's rendezvous sleeps through `threading`.
    while frame is not None and frame.f_code.co_filename.endswith("/threading.py"):
        frame = frame.f_back
    while frame is not None and any(part in frame.f_code.co_filename for part in _WAITING_FILES):
        if frame.f_code.co_name != "<module>":
            calls.append(frame)
        frame = frame.f_back
    return calls


def may_wait_for_a_gpu(frame: FrameType) -> bool:
    """Any operation may. A rank that sleeps or loads data does not, although it has a call under way."""
    return not frame.f_code.co_filename.endswith(_WAITING_ON_THE_HOST) and not statements.sleeps(*line_of(frame))


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def jobs_frames(frame: FrameType) -> list[FrameType]:
    """Those of the job's own code, innermost first."""
    frames = takewhile(lambda each: "/distlab/probe/warm/" not in each.f_code.co_filename, outwards(frame))
    return [each for each in frames if not is_library(each.f_code.co_filename)]


def line_of(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno or 0


def seconds_if_short(timeout: object) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
    return seconds if 0 < seconds <= SHORT_TIMEOUT_S else 0


def patience_s(calls: list[FrameType], of_groups_s: float) -> float:
    """How long until the job's own timeout ends a wait, or 0 if it has none that it counts on.

    It counts on one that it gave to the call itself. That of a group or a store holds for every call,
    so it is part of the plan only where the job is ready to catch the error.
    """
    given, inherited_s = [], of_groups_s
    for frame in (each for each in calls if each.f_code.co_name in _TAKE_A_TIMEOUT):
        values = frame.f_locals
        given += [*values.get("args", ()), *values.get("kwargs", {}).values(), values.get("timeout")]
        if frame.f_code.co_name == "store_wait":
            inherited_s = seconds_if_short(getattr(values["args"][0], "timeout", None))
    if timeouts := [each for each in given if isinstance(each, timedelta)]:
        return seconds_if_short(timeouts[0])
    is_expected = inherited_s and any(statements.has_handler(*line_of(each)) for each in jobs_frames(calls[0]))
    return inherited_s if is_expected else 0

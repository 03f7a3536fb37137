"""Streams and events. Work on the CPU is done when its call returns, so there is nothing to wait for."""

from __future__ import annotations

import itertools
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import accelerator, provide, returning


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    query = returning(True)
    wait = synchronize = returning()


class Stream:
    _ids = itertools.count(1)

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device_index = node.index(device)
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self.stream_id = self.cuda_stream = next(self._ids)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        _thread.outer.append(current_stream(self.device_index))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(_thread.outer.pop())

    query = returning(True)
    is_capturing = returning(False)
    priority_range = staticmethod(returning((0, -3)))
    wait_event = wait_stream = synchronize = returning()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}
        self.outer: list[Stream] = []


_thread = _Thread()
_defaults: dict[int, Stream] = {}


def default_stream(device: Any = None) -> Stream:
    index = node.index(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device: Any = None) -> Stream:
    return _thread.current.get(node.index(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _thread.current[stream.device_index] = stream


def on_stream(stream: Stream | None) -> AbstractContextManager[Any]:
    return stream if isinstance(stream, Stream) else nullcontext()


def install() -> None:
    provide(torch.cuda, Stream=Stream, Event=Event, default_stream=default_stream, stream=on_stream)
    for package in (torch.cuda, accelerator):
        provide(package, current_stream=current_stream, set_stream=set_stream)
    torch.Stream, torch.Event = Stream, Event
    torch.cuda.StreamContext.__enter__ = lambda self: on_stream(self.stream).__enter__()
    torch.cuda.StreamContext.__exit__ = lambda self, *error: on_stream(self.stream).__exit__(*error)
    torch.cuda.StreamContext.__init__ = lambda self, stream: setattr(self, "stream", stream)
    torch.Tensor.record_stream = returning()
    _complete_the_cpus()


def _complete_the_cpus() -> None:
    """FSDP takes these for a model that is on the CPU, and they lack some of what it calls."""
    if not hasattr(torch.cpu.Stream, "synchronize"):
        torch.cpu.Stream.synchronize = returning()
    for name in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, lambda self, event=None: event or Event())

"""Collects a process's records of training, and sends them to the lab a few times a second."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

import torch

from distlab.probe import channel
from distlab.probe.patching import after_call, before_call
from distlab.probe.training.hooking import OWNER
from distlab.protocol.stacks import trim_stack
from distlab.protocol.training import DATA_NAME, Began, Left, Record, Site

_FLUSH_AFTER_S = 0.2
_encode = json.JSONEncoder(separators=(",", ":")).encode

on_leaving: list[Callable[[], object]] = []
"""Called before the process leaves or changes its default group, and at its end."""
after_leaving: list[Callable[[], object]] = []


class _Journal:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.sites: dict[tuple[object, ...], int] = {}
        self.unsent_sites: dict[int, Site] = {}
        self.lock = threading.RLock()
        self.sent_at = time.monotonic()
        self.began = Began()
        self.groups = 0
        self.is_open = self.will_close = False


_journal = _Journal()


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    if torch.distributed.is_available():
        c10d = torch.distributed.distributed_c10d
        before_call(c10d, "_update_default_pg", lambda group: leave())
        after_call(c10d, "_update_default_pg", lambda _, group: _note_group(group))


def _after_fork() -> None:
    """The child writes a file of its own, which must hold the sites that it inherits."""
    _journal.lines, _journal.lock, _journal.began = [], threading.RLock(), Began()
    _journal.is_open = _journal.will_close = False
    _journal.unsent_sites = {number: _site_record(key, number) for key, number in _journal.sites.items()}


def _note_group(group: Any) -> None:
    if group is None:
        _journal.began = Began()
        return
    _journal.groups += 1
    # Ray runs several trainings at once, each with its own ranks 0 and 1, in workers that it may use again.
    name = os.environ.get("MASTER_PORT") if "ray.train" in sys.modules else _journal.groups
    _journal.began = Began(rank=group.rank(), group=f"{name}/{group.size()}")


def site() -> int:
    """A number for the job's present stack."""
    frame: FrameType | None = sys._getframe(1)
    places: list[object] = []
    while frame is not None:
        code = frame.f_code
        places += (code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    if (number := _journal.sites.get(key := tuple(places))) is None:
        number = _journal.sites[key] = len(_journal.sites)
        _journal.unsent_sites[number] = _site_record(key, number)
    return number


def _site_record(places: tuple[Any, ...], number: int) -> Site:
    frames = [[places[at], places[at + 1] or 0, places[at + 2]] for at in range(0, len(places), 3)]
    return Site(number=number, stack=trim_stack(channel.without_the_lab(frames[::-1])))


def write(record: Record) -> None:
    journal = _journal
    if not journal.is_open:
        _open()
    while journal.unsent_sites:
        _add(journal.unsent_sites.popitem()[1])
    _add(record)
    if time.monotonic() - journal.sent_at > _FLUSH_AFTER_S:
        flush()


def _add(record: Record) -> None:
    fields = {name: value for name, default in record.FIELDS.items() if (value := getattr(record, name)) != default}
    _journal.lines.append(_encode({"record": record.TAG, **fields}) + "\n")


def _open() -> None:
    _journal.is_open, _journal.began.time = True, time.monotonic()
    _add(_journal.began)
    flush()
    if not _journal.will_close:
        _journal.will_close = True
        atexit.register(OWNER.run, leave)
        # A rank that multiprocessing forked runs no atexit function.
        Finalize(None, OWNER.run, (leave,), exitpriority=0)


def flush() -> None:
    with _journal.lock:
        lines, _journal.lines, _journal.sent_at = _journal.lines, [], time.monotonic()
        if lines:
            channel.emit_data(DATA_NAME, "".join(lines).encode())


def leave() -> None:
    if _journal.is_open:
        for listener in on_leaving:
            listener()
        _add(Left())
        _journal.is_open = False
        flush()
    for listener in after_leaving:
        listener()

"""Follows a process's output and the text files that it writes."""

from __future__ import annotations

import atexit
import builtins
import functools
import io
import os
import re
import sys
from itertools import count
from typing import Any

from distlab.probe.evaluation.publishing import publish
from distlab.probe.training.hooking import Function, around, hide_frame, shielded, unnoticed
from distlab.protocol.evaluation import Printed, Wrote

_LONGEST_LINE = 4000
_MOST_OF_A_FILE = 4 << 20
_HAS_A_NUMBER = re.compile(r"\d|nan|inf", re.IGNORECASE)
_NOT_PUBLISHED = re.compile(r"^/(proc|sys|dev)/|/\.cache/|/torchinductor|\.(py|cpp|h|html|svg|lock)$")
_openings = count()


def install() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "__dict__"):
            _follow_output(stream)
    _Hooks.note, _Hooks.finish = shielded(_note), shielded(_finish)
    builtins.open = io.open = _following(builtins.open)


def _follow_output(stream: Any) -> None:
    unfinished = ""

    def note(args: tuple[Any, ...], _: object) -> None:
        nonlocal unfinished
        if not args or not isinstance(args[0], str):
            return
        *lines, rest = (unfinished + args[0]).split("\n")
        unfinished = rest[-_LONGEST_LINE:]
        for line in lines:
            # What a progress bar shows depends on when it was last drawn.
            *_, line = line.rstrip("\r").split("\r")
            if len(line) < _LONGEST_LINE and _HAS_A_NUMBER.search(line) and not re.search(r"\[\d+:\d\d[<,]", line):
                publish(Printed(site=-1, line=line))

    around(stream, "write", note)
    # The hook needs torch, which Python takes apart as it shuts down.
    atexit.register(vars(stream).pop, "write", None)


class _Hooks:
    note: Function
    finish: Function


class TextIOWrapper(io.TextIOWrapper):
    """A subclass, since a hook among a file's own attributes would keep it from closing when the job lets go of it."""

    followed: Wrote
    room = _MOST_OF_A_FILE

    @unnoticed
    def write(self, text: str, /) -> int:
        try:
            written = super().write(text)
        except BaseException as error:
            hide_frame(error)
            raise
        if self.room > 0 and not sys.is_finalizing():
            _Hooks.note(self, text)
        return written

    @unnoticed
    def close(self) -> None:
        if not sys.is_finalizing():
            _Hooks.finish(self)
        try:
            super().close()
        except BaseException as error:
            hide_frame(error)
            raise


def _note(file: TextIOWrapper, text: str) -> None:
    file.room -= len(text)
    record = file.followed
    record.text = record.text + text if file.room > 0 else ""
    if text.endswith("\n"):
        _finish(file)


def _finish(file: TextIOWrapper) -> None:
    if file.followed.text:
        record, file.followed.text = file.followed.copy(), ""
        publish(record)


def _following(original: Function) -> Any:
    follow = shielded(_follow_file)

    def open(*args: Any, **kwargs: Any) -> Any:
        try:
            file = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if type(file) is not io.TextIOWrapper or not file.writable() or sys.is_finalizing():
            return file
        return follow(file, args[5] if args[5:] else kwargs.get("newline")) or file

    # As the built-in is, it must not be bound when a class keeps it.
    return functools.update_wrapper(functools.partial(unnoticed(open)), original)


def _follow_file(file: Any, newline: str | None) -> TextIOWrapper | None:
    path = "" if isinstance(file.name, int) else os.path.abspath(os.fsdecode(file.name))
    if _NOT_PUBLISHED.search(path):
        return None
    mode, settings = file.mode, (file.encoding, file.errors, newline, file.line_buffering, file.write_through)
    followed = TextIOWrapper(file.detach(), *settings)
    followed.followed = Wrote(site=-1, path=path, opening=next(_openings), appends="a" in mode, text="")
    vars(followed)["mode"] = mode
    return followed

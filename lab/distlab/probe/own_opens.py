"""Lets a process that writes many files report each open itself, which costs far less than a stop for the tracer.

The tracer sees every open that this leaves alone: the first ones, any that fails, and all while the agent says no.
"""

from __future__ import annotations

import _socket
import _thread
import builtins
import io
import marshal
import os
import stat
import sys
import time

from distlab.probe import channel
from distlab.probe.patching import hide_frame, raise_if_the_jobs, uncompiled, when_imported
from distlab.protocol.events import EvidenceLost, FileChanged
from distlab.protocol.probe_channel import MARSHAL_VERSION, MAY_REPORT_OPENS, UNTRAPPED_MODE, ReportsOpens
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, TypeVar

    Value = TypeVar("Value")

# Most processes never get so far, and keep Python's own `open`.
OPENS_BEFORE_ASKING = 100
_WHOLE_WRITES = frozenset(("w", "wb", "wt", "w+", "wb+", "w+b", "x", "xb", "xt"))
_STACKS_KEPT = 256
_ROOM_FOR_REPORTS = 1 << 18
_PEEK = _socket.MSG_PEEK | _socket.MSG_DONTWAIT
_native_open = io.open


class _LeftToTheTracer(Exception):
    pass


class _File:
    """One that is being opened."""

    __slots__ = ("began", "flags", "folder_fd", "name", "old_size", "path", "stack", "told")

    def __init__(self, began: float, path: str, folder_fd: int, name: str, flags: int, stack: bytes) -> None:
        self.began, self.path, self.stack = began, path, stack
        self.folder_fd, self.name, self.flags = folder_fd, name, flags
        self.old_size: int | None = None
        self.told: list[int] = []

    def measure(self) -> None:
        try:
            status = os.lstat(self.name, dir_fd=self.folder_fd)
        except FileNotFoundError:
            return
        if not stat.S_ISREG(status.st_mode):
            raise _LeftToTheTracer
        self.old_size = status.st_size

    def is_empty(self) -> bool:
        try:
            status = os.lstat(self.name, dir_fd=self.folder_fd)
        except OSError:
            return False
        return stat.S_ISREG(status.st_mode) and not status.st_size

    def open_untrapped(self) -> int:
        try:
            return os.open(self.name, self.flags | os.O_EXCL, UNTRAPPED_MODE | 0o666, dir_fd=self.folder_fd)
        except FileExistsError:
            self.measure()
        return os.open(self.name, self.flags | os.O_NOFOLLOW, UNTRAPPED_MODE | 0o666, dir_fd=self.folder_fd)

    def tell(self, line: _socket.socket) -> None:
        report = (self.began, self.path, self.flags, self.old_size, _thread.get_native_id(), self.stack)
        try:
            # In one call, so that no signal handler runs between sending and noting it.
            self.told.extend(map(line.send, [marshal.dumps(report, MARSHAL_VERSION)]))
        except OSError as error:
            raise_if_the_jobs(error)
            detail = f"a process could not report a file that it made: {error}"
            channel.emit(EvidenceLost(evidence=[FileChanged.TAG], cause="unsendable", detail=detail))


class _Line:
    """To the agent. It belongs to one process, and a fork gets its own."""

    def __init__(self) -> None:
        self._opens = 0
        self._socket: _socket.socket | None = None
        self._stacks: dict[tuple[int, ...], tuple[bytes, list[object]]] = {}
        self._detours: set[tuple[str, str]] = set()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        # The job may have closed the descriptor, and its number may be another's by now.
        if self._socket is not None:
            self._socket.detach()
        self._opens, self._socket = 0, None

    def count_an_open(self) -> None:
        self._opens += 1
        if self._opens == OPENS_BEFORE_ASKING:
            ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            ours.settimeout(None)
            ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _ROOM_FOR_REPORTS)
            channel.send(ReportsOpens(), fds=[theirs.fileno(), ours.fileno()])
            theirs.close()
            self._socket = ours

    def is_permitted(self) -> bool:
        if self._socket is None:
            return False
        try:
            if self._socket.recv(len(MAY_REPORT_OPENS), _PEEK) == MAY_REPORT_OPENS:
                return True
        except BlockingIOError:
            return False
        except OSError as error:
            raise_if_the_jobs(error)
        self._socket.detach()
        self._socket = None
        return False

    def open(self, name: str | bytes, flags: int) -> int:
        """An `opener` for Python's `open`."""
        return self.report(name if isinstance(name, str) else os.fsdecode(name), flags, _File.open_untrapped)

    def report(self, name: str, flags: int, opening: Callable[[_File], Value]) -> Value:
        """Has `opening` open a file, and tells the agent what the tracer would have learned."""
        began, line = time.monotonic(), self._socket
        if line is None:
            raise _LeftToTheTracer
        try:
            folder, _, base = (name if name.startswith("/") else f"{os.getcwd()}/{name}").rpartition("/")
            folder_fd = os.open(folder or "/", os.O_PATH)
        except (OSError, ValueError) as error:
            raise_if_the_jobs(error)
            raise _LeftToTheTracer from None
        try:
            path = f"{self._resolve(folder or '/', folder_fd).rstrip('/')}/{base}"
            file = _File(began, path, folder_fd, base, flags, self._packed_stack(sys._getframe(1)))
            try:
                result = _attempt(opening, file)
                file.tell(line)
            except _LeftToTheTracer:
                raise
            except BaseException:
                # A signal handler of the job's has raised, most likely just after the system call.
                if not file.told and file.is_empty():
                    file.tell(line)
                raise
            return result
        finally:
            os.close(folder_fd)

    def _resolve(self, folder: str, fd: int) -> str:
        try:
            real = os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)")
        except OSError as error:
            raise_if_the_jobs(error)
            raise _LeftToTheTracer from None
        if real != folder and (folder, real) not in self._detours:
            # The tracer reports the links on the way.
            self._detours.add((folder, real))
            raise _LeftToTheTracer
        return real

    def _packed_stack(self, innermost: FrameType) -> bytes:
        frame: FrameType | None = innermost
        place: list[int] = []
        codes: list[object] = []
        while frame is not None:
            # The codes are kept with the stack, so that no other takes their ids.
            codes.append(code := frame.f_code)
            place += id(code), frame.f_lasti
            frame = frame.f_back
        if (known := self._stacks.get(key := tuple(place))) is None:
            if len(self._stacks) >= _STACKS_KEPT:
                self._stacks.clear()
            stack = trim_stack(channel.stack_of(innermost))
            known = self._stacks[key] = marshal.dumps(stack, MARSHAL_VERSION), codes
        return known[0]


def _attempt(opening: Callable[[_File], Value], file: _File) -> Value:
    try:
        return opening(file)
    except (OSError, ValueError, RuntimeError) as error:
        raise_if_the_jobs(error)
        raise _LeftToTheTracer from None


_line = _Line()
_has_stood_in = False


class _Open:
    """Takes the place of `open`, which unlike a function of Python's does not bind as a class's attribute."""

    def __init__(self) -> None:
        self.__wrapped__: Any = _native_open
        self.__module__, self.__name__, self.__qualname__ = "builtins", "open", "open"
        self.__doc__ = _native_open.__doc__
        self._line, self._modes = _line, _WHOLE_WRITES

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            mode = args[1] if len(args) > 1 else kwargs.get("mode")
            if type(mode) is str and mode in self._modes and len(args) < 8 and "opener" not in kwargs:
                try:
                    if self._line.is_permitted():
                        return self.__wrapped__(*args, **kwargs, opener=self._line.open)
                except _LeftToTheTracer:
                    pass
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    def __reduce__(self) -> str:
        return "open"


def install() -> None:
    when_imported("torch.serialization", _patch_torchs_writer)


def _patch_torchs_writer(_: object) -> None:
    """`torch.save` opens its file in C++, so it must stop. But the tracer lets a path under /proc go at first sight."""
    writer = sys.modules["torch"]._C.PyTorchFileWriter
    original = writer.__init__

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        def open_through_proc(file: _File) -> None:
            file.measure()
            # What torch writes depends on the file's own name, and not on its folder's.
            original(self, f"/proc/self/fd/{file.folder_fd}/{file.name}", *args[1:], **kwargs)

        try:
            if args and type(args[0]) is str:
                _line.count_an_open()
                try:
                    if _line.is_permitted():
                        return _line.report(args[0], os.O_TRUNC, open_through_proc)
                except _LeftToTheTracer:
                    pass
            original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    writer.__init__ = uncompiled(__init__)


def before_a_write() -> None:
    """Python is about to make a file, or to empty one."""
    global _has_stood_in
    _line.count_an_open()
    if not _has_stood_in and builtins.open is _native_open and _line.is_permitted():
        _has_stood_in = True
        builtins.open = stand_in = _Open()
        when_imported("torch", lambda _: uncompiled(_Open.__call__))
        when_imported("pathlib", lambda pathlib: _patch_pathlib(pathlib, stand_in))


def _patch_pathlib(pathlib: Any, stand_in: _Open) -> None:
    """`io.open` itself stays, or a reference to it that the job took earlier could not be pickled."""
    names = getattr(pathlib.Path.open, "__globals__", {})
    if "_NormalAccessor" in names:  # Python 3.10
        names["_NormalAccessor"].open = stand_in
    elif names.get("io") is io and io.open is _native_open:
        names["io"] = type(io)("io")
        vars(names["io"]).update(vars(io), open=stand_in)

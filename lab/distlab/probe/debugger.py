"""`breakpoint()` in a rank: pdb on a pseudo-terminal whose other end the lab joins to the user's own."""

from __future__ import annotations

import contextlib
import os
import pdb
import signal
import sys
import termios
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from distlab.probe import channel
from distlab.protocol.events import Remark
from distlab.protocol.reports import DebuggerTunnel

_one_thread = threading.RLock()
_has_no_terminal = False


def attach(*, header: str | None = None, frame: FrameType | None = None, **_: Any) -> None:
    """Stops in the caller's frame. If the lab has no terminal, the run gets a note and the rank carries on."""
    if _has_no_terminal:
        return
    debugger = _Debugger(header) if channel.in_lab() else pdb.Pdb()
    debugger.set_trace(frame or sys._getframe(1))


class _Debugger(pdb.Pdb):
    def __init__(self, header: str | None) -> None:
        super().__init__(nosigint=True)
        self._header = header
        self._is_stepping = False

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()

    # Each of these prints a line and then prompts, so they need the terminal before `interaction` does.
    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if self.stop_here(frame):
            self._stop(super().user_call, frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        self._stop(super().user_line, frame)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        self._stop(super().user_return, frame, return_value)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        self._stop(super().user_exception, frame, exc_info)

    user_opcode = user_line

    def _stop(self, prompt: Any, frame: FrameType, *arguments: Any) -> None:
        with _one_thread:
            terminal = _ask_for_terminal(self._is_stepping)
            if terminal is None:
                _pass_over(frame)
                self.set_continue()
                return
            with _talking_to(terminal):
                self.stdin, self.stdout, self._is_stepping = sys.stdin, sys.stdout, True
                if self._header:
                    self.message(self._header)
                    self._header = None
                prompt(frame, *arguments)


def _ask_for_terminal(is_stepping: bool) -> int | None:
    """Waits for this process's turn, which the lab announces with an empty line."""
    master, terminal = os.openpty()
    usual = termios.tcgetattr(terminal)
    termios.tcsetattr(terminal, termios.TCSANOW, [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]])
    is_main = threading.current_thread() is threading.main_thread()
    channel.send(DebuggerTunnel(is_stepping=is_stepping, takes_interrupts=is_main), fds=[master])
    os.close(master)
    with contextlib.suppress(OSError, termios.error):
        if os.read(terminal, 1):
            termios.tcsetattr(terminal, termios.TCSANOW, usual)
            return terminal
    os.close(terminal)
    return None


def _pass_over(frame: FrameType) -> None:
    global _has_no_terminal
    _has_no_terminal = True
    place = f"{os.path.basename(frame.f_code.co_filename)}, in {frame.f_code.co_name}"
    message = f"a breakpoint ({place}) was passed over; to stop there, use `distlab run` in a terminal"
    channel.emit(Remark(kind="breakpoint", message=message))


@contextlib.contextmanager
def _talking_to(terminal: int) -> Iterator[None]:
    """Line editing works only on descriptors 0 and 1, and what the user prints must reach them too."""
    with contextlib.ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            saved = os.dup(fd)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, fd)
            os.dup2(terminal, fd)
            undo.callback(setattr, sys, name, getattr(sys, name))
            opened = open(fd, "w" if fd else "r", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, undo.enter_context(opened))
        os.close(terminal)
        if threading.current_thread() is threading.main_thread():
            # At the prompt, Ctrl-C is the debugger's and not the job's.
            if (handler := signal.signal(signal.SIGINT, signal.default_int_handler)) is not None:
                undo.callback(signal.signal, signal.SIGINT, handler)
        yield

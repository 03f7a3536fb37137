"""Reports exceptions that the job deals with itself, and the exits that it chooses. They explain a later failure."""

from __future__ import annotations

import _thread
import os
import sys
import time

from distlab.probe import channel, exceptions
from distlab.probe.patching import before_call, guarded, when_imported
from distlab.protocol.events import Caught, Quitting, Stack
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from distlab.protocol.codes import Sighting

# A job may log an exception for each bad sample. Past this many of a kind, one a second is reported.
_ALWAYS_REPORTED = 20
_CHILD_RUNNERS = ("/multiprocessing/spawn.py", "/multiprocessing/popen_fork.py", "/multiprocessing/forkserver.py")

before_hard_exit: list[Callable[[], object]] = []
"""Each is called before `os._exit`, which runs no `atexit` handler."""

_reported: dict[Sighting, tuple[int, float]] = {}
_reporting_threads: set[int] = set()


def install() -> None:
    on_exit = guarded(_on_exit)
    for module, name, before in ((sys, "exit", on_exit), (os, "_exit", guarded(_on_hard_exit))):
        setattr(module, name, _StandIn(module, name, before=before))
    when_imported("_sitebuiltins", lambda module: setattr(module.Quitter, "__call__", _quitting(module, on_exit)))
    when_imported("traceback", lambda module: before_call(module.TracebackException, "__init__", _on_formatting))
    when_imported("socket", _watch_lookups)


def report(error: BaseException, how: Sighting, waited_s: float = 0.0) -> None:
    count, last = _reported.get(how, (0, 0.0))
    # Making an exception's message may format another.
    if _thread.get_ident() in _reporting_threads or (count >= _ALWAYS_REPORTED and time.monotonic() - last < 1):
        return
    _reported[how] = count + 1, time.monotonic()
    _reporting_threads.add(_thread.get_ident())
    try:
        fields = exceptions.fields_of(error)
        if how in ("call", "lookup"):
            # It has only begun its way up, so its traceback lacks the job's frames.
            fields["stack"] = trim_stack(channel.current_stack())
        channel.emit(Caught(how=how, waited_s=waited_s, **fields))
    finally:
        _reporting_threads.discard(_thread.get_ident())


def report_handled() -> None:
    """The process is about to quit or to leave its group, which it may do from an `except` or a `finally`."""
    if isinstance(handled := sys.exc_info()[1], Exception):
        report(handled, "exit")


class _StandIn:
    """Takes the place of a built-in function, which unlike one of Python's does not bind as a class's attribute."""

    def __init__(
        self,
        module: Any,
        name: str,
        before: Callable[..., object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name
        self.__doc__ = self.__wrapped__.__doc__
        self._before, self._on_error = before, on_error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._before:
            self._before(*args[:1])
        try:
            return self.__wrapped__(*args, **kwargs)
        except Exception as error:
            if self._on_error:
                self._on_error(error)
            raise

    def __reduce__(self) -> str:
        return self.__name__


def _quitting(module: Any, on_exit: Callable[..., object]) -> Callable[..., Any]:
    original = module.Quitter.__call__

    def quit_(quitter: object, code: object = None) -> Any:
        on_exit(code)
        return original(quitter, code)

    return quit_


def _on_exit(code: object = None) -> None:
    report_handled()
    status = (code or 0) % 256 if code is None or isinstance(code, int) else 1
    if status and not _only_passes_it_on(stack := channel.current_stack()):
        message = "" if isinstance(code, int) else exceptions.message_of(code)
        lines = exceptions.deciding_lines(stack)
        channel.emit(Quitting(status=status, message=message, stack=trim_stack(stack), decided_by=lines))


def _only_passes_it_on(stack: Stack) -> bool:
    """A warm start and multiprocessing catch the job's exit, and then make one of their own with its status."""
    return not stack or stack[-1][0].endswith(_CHILD_RUNNERS)


def _on_hard_exit(code: object = None) -> None:
    _on_exit(code)
    for listener in before_hard_exit:
        listener()


def _on_formatting(_: object, exc_type: object = None, exc_value: object = None, *__: object, **___: object) -> None:
    """`logging.exception` and `traceback.print_exc` both come here."""
    if isinstance(exc_value, Exception) and exc_value is sys.exc_info()[1]:
        report(exc_value, "logged")


def _watch_lookups(socket: Any) -> None:
    """The node's name server sees a look-up fail, but not which line asked."""
    on_error = guarded(lambda error: report(error, "lookup"))
    for name in ("getaddrinfo", "gethostbyname"):
        setattr(socket, name, _StandIn(socket, name, on_error=on_error))

"""What Ctrl-C, and the signals that mean the same, do at each stage of a command."""

from __future__ import annotations

# Until the first handler is set, Ctrl-C prints a traceback. So this imports only what is built in.
import _signal  # type: ignore[import-not-found]
import os
import sys

STATUS = 130
_RETRY_S = 0.02
has_come = False


def _handle_with(handler: object) -> None:
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
        if number != _signal.SIGHUP or _signal.getsignal(number) != _signal.SIG_IGN:
            _signal.signal(number, handler)


def exit_at_once() -> None:
    """For as long as there is nothing to undo. A library that is being imported may garble an exception."""
    _handle_with(lambda *_: os._exit(STATUS))


def raise_from_now() -> None:
    _handle_with(_interrupt)
    sys.unraisablehook = _raise_again


def ignore() -> None:
    """For a command that is over."""
    _handle_with(_signal.SIG_IGN)
    _signal.signal(_signal.SIGALRM, _signal.SIG_IGN)


def _interrupt(*_: object) -> None:
    global has_come
    has_come = True
    raise KeyboardInterrupt


def _raise_again(lost: sys.UnraisableHookArgs) -> None:
    """Python only prints what is raised in a finalizer, and the run would go on."""
    if issubclass(lost.exc_type, KeyboardInterrupt):
        _signal.signal(_signal.SIGALRM, _interrupt)
        _signal.setitimer(_signal.ITIMER_REAL, _RETRY_S)
    else:
        sys.__unraisablehook__(lost)

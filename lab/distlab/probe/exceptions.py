"""Reports the exceptions that end a process or a thread."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.patching import guarded, when_imported
from distlab.protocol.addresses import BARE_JOIN, IPV6_START
from distlab.protocol.colours import without_colours
from distlab.protocol.events import Lines, Raised, Stack
from distlab.protocol.stacks import is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LONGEST_MESSAGE = 6000
# The number of the instruction differs between Pythons. It is the last of any `raise`.
_RAISE = compile("raise error", "", "exec").co_code[-2]
after_report: list[Callable[[], None]] = []
dead_threads: set[int] = set()
"""The ids of the processes in which an exception has ended a thread. A fork inherits the set."""


def install() -> None:
    when_imported("multiprocessing.process", _watch_child_processes)
    when_imported("torch.multiprocessing.spawn", _watch_spawned_ranks)
    when_imported("threading", _watch_threads)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def message_of(error: object) -> str:
    try:
        text = without_colours(str(error))
    except Exception:
        return "(its message cannot be shown)"
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}\n...\n{text[-half:]}"


def report(error: BaseException, fatal: bool = True, thread: Any = None) -> None:
    name, is_daemon = (str(thread.name), bool(thread.daemon)) if thread else (None, False)
    channel.emit(Raised(fatal=fatal, thread=name, is_daemon=is_daemon, **fields_of(error)))
    for callback in after_report:
        callback()


def fields_of(error: BaseException) -> dict[str, Any]:
    chain = [error]
    while len(chain) < 6 and (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    filename = next((each.filename for each in chain if isinstance(each, OSError) and each.filename), None)
    stack, raised_in = channel.traceback_stack(error.__traceback__), [_raised_in(each) for each in chain]
    return {
        "type": type(error).__name__,
        "message": message_of(error),
        "stack": stack,
        "causes": [describe(cause) for cause in chain[1:]],
        "filename": None if filename is None else str(filename),
        "raised_in": raised_in,
        "decided_by": deciding_lines(stack) if raised_in[0] else None,
        "bare_address": _bare_address_in(chain) if isinstance(error, ValueError | OSError | RuntimeError) else None,
    }


def _bare_address_in(chain: list[BaseException]) -> str | None:
    """What fails to parse `host:port` seldom says what it was given."""
    for traceback in (each.__traceback__ for each in chain):
        while traceback is not None:
            for value in list(traceback.tb_frame.f_locals.values()):
                if type(value) is str and len(value) < 1000 and IPV6_START in value:
                    import re

                    if found := re.search(BARE_JOIN, value):
                        return found[0]
            traceback = traceback.tb_next
    return None


def _raised_in(error: BaseException) -> str | None:
    """What native code raises has the job's frame innermost too, but there it is at a call."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is None:
        return None
    code = traceback.tb_frame.f_code
    return code.co_filename if code.co_code[traceback.tb_lasti] == _RAISE else None


def deciding_lines(stack: Stack) -> list[Lines] | None:
    if not stack or is_library(stack[-1][0]):
        return None
    try:
        from distlab.probe import statements

        return statements.deciding_lines(stack)
    except Exception:
        # The job may have hidden `ast` behind a module of its own, or Python may be shutting down.
        return None


def _reporting(function: Any, tell: Callable[[BaseException], None]) -> Any:
    def report_failure(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # torch's CheckpointException is no Exception.
            if not isinstance(error, SystemExit | KeyboardInterrupt):
                tell(error)
            raise

    return report_failure


def _watch_child_processes(module: Any) -> None:
    """multiprocessing prints a child's exception itself, and never calls the hook."""
    module.BaseProcess.run = _reporting(module.BaseProcess.run, guarded(report))


def _watch_spawned_ranks(module: Any) -> None:
    """`mp.spawn` catches a rank's exception, to raise it again in the parent."""
    wrap, tell = module._wrap, guarded(report)

    def _wrap(function: Any, *args: Any) -> Any:
        return wrap(_reporting(function, tell), *args)

    _wrap.__module__, _wrap.__qualname__ = wrap.__module__, wrap.__qualname__
    module._wrap = _wrap


def _watch_threads(threading: Any) -> None:
    previous, tell = threading.excepthook, guarded(report)

    def on_thread_failure(failure: Any) -> None:
        if isinstance(failure.exc_value, Exception):
            dead_threads.add(os.getpid())
            tell(failure.exc_value, fatal=False, thread=failure.thread)
        previous(failure)

    threading.excepthook = on_thread_failure

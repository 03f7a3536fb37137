"""Reports the exceptions that end a process or a thread."""

from __future__ import annotations

from distlab.probe import channel
from distlab.probe.patching import guarded, when_imported
from distlab.protocol.events import Raised

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LONGEST_MESSAGE = 6000
after_report: list[Callable[[], None]] = []


def install() -> None:
    when_imported("multiprocessing.process", _watch_child_processes)
    when_imported("torch.multiprocessing.spawn", _watch_spawned_ranks)
    when_imported("threading", _watch_threads)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message_of(error)}"


def _message_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return "(its message cannot be shown)"
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}\n...\n{text[-half:]}"


def report(error: BaseException, fatal: bool = True) -> None:
    chain = [error]
    while len(chain) < 6 and (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    filename = next((each.filename for each in chain if isinstance(each, OSError) and each.filename), None)
    channel.emit(
        Raised(
            type=type(error).__name__,
            message=_message_of(error),
            stack=channel.traceback_stack(error.__traceback__),
            causes=[describe(cause) for cause in chain[1:]],
            filename=None if filename is None else str(filename),
            fatal=fatal,
        )
    )
    for callback in after_report:
        callback()


def _reporting(function: Any, tell: Callable[[Exception], None]) -> Any:
    def report_failure(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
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
            tell(failure.exc_value, fatal=False)
        previous(failure)

    threading.excepthook = on_thread_failure

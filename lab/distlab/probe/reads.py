"""Reports the files that Python opens for reading, which the tracer lets through for speed.

The same audit hook sees the exception that ends the process, whichever `sys.excepthook` the job installs.
"""

from __future__ import annotations

import os
import sys

from distlab.probe import channel, exceptions
from distlab.probe.patching import when_imported
from distlab.protocol.events import FileRead
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sys.excepthook"))
_NOT_DATA = (".py", ".pyc", ".so")
_NOT_THE_JOBS = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/etc/",
    "/usr/",
    "/.distlab/",
    sys.prefix + "/",
    sys.base_prefix + "/",
)


def install() -> None:
    sys.addaudithook(_on_audit_event)
    for name in ("exists", "isfile", "isdir"):
        _report_misses(os.path, name)
    when_imported("pathlib", _watch_pathlib)


def _watch_pathlib(pathlib: Any) -> None:
    for name in ("exists", "is_file", "is_dir"):
        _report_misses(pathlib.Path, name)


def _report_misses(owner: Any, name: str) -> None:
    """A test for a file raises no audit event, yet a job can wait for ever on its answer."""
    test = getattr(owner, name)

    def reporting_test(path: Any, *args: Any, **kwargs: Any) -> Any:
        is_there = test(path, *args, **kwargs)
        if not is_there:
            try:
                # It may be there as another kind of file, or have been written only since the test.
                _report_read(path, is_found=os.access(path, os.F_OK) and not test(path, *args, **kwargs))
            except Exception:
                return is_there
        return is_there

    for attribute in ("__name__", "__qualname__", "__doc__"):
        setattr(reporting_test, attribute, getattr(test, attribute))
    reporting_test.__module__ = owner.__module__ if isinstance(owner, type) else owner.__name__
    setattr(owner, name, reporting_test)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        # An exception from here would fail the job's own call.
        try:
            if event == "sys.excepthook":
                exceptions.report(arguments[2])
            elif event != "open" or not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
                _report_read(arguments[0])
        except Exception:
            return


def _report_read(name: Any, is_found: bool | None = None) -> None:
    if isinstance(name, int):
        return
    path = os.fsdecode("." if name is None else name)
    if path.endswith(_NOT_DATA) or path.startswith(_NOT_THE_JOBS):
        return
    caller = sys._getframe(2)
    if "importlib._bootstrap" not in caller.f_code.co_filename:
        stack = trim_stack(channel.stack_of(caller))
        is_found = os.access(path, os.F_OK) if is_found is None else is_found
        channel.emit(FileRead(path=os.path.abspath(path), found=is_found, stack=stack))

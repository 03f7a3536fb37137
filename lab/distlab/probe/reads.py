"""Reports the files that Python opens, imports, lists or tests for, which the tracer lets through for speed.

The same audit hook sees the exception that ends the process, whichever `sys.excepthook` the job installs.
"""

from __future__ import annotations

import os
import stat
import sys
import time

from distlab.probe import channel, exceptions, own_opens
from distlab.probe.patching import before_call, raise_if_the_jobs, when_imported
from distlab.protocol.node_paths import is_on_disk
from distlab.protocol.probe_channel import Looked
from distlab.protocol.stacks import lists_for_imports, trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from distlab.protocol.codes import Look

_GLOBS = ("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob")
_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "sys.excepthook", *_GLOBS))
_OF_THE_SYSTEM = ("/etc/", "/usr/lib", "/usr/share/", "/usr/local/lib", os.path.dirname(os.__file__) + "/")
_GLOBBING_FILES = ("/glob.py", "/pathlib.py", "/pathlib/_local.py", "/pathlib/__init__.py")
_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py", "/futures/thread.py", "/futures/_base.py", "/pool.py")

_last_glob: str | None = None


def install() -> None:
    sys.addaudithook(_on_audit_event)
    for name in ("exists", "lexists", "isfile", "isdir"):
        _report_tests(os.path, name)
    when_imported("pathlib", _watch_pathlib)
    for module in ("safetensors.torch", "safetensors.numpy"):
        when_imported(module, lambda library: before_call(library, "load_file", _on_native_load))


def _watch_pathlib(pathlib: Any) -> None:
    for name in ("exists", "is_file", "is_dir"):
        _report_tests(pathlib.Path, name)


def _on_native_load(filename: Any, *_: object, **__: object) -> None:
    report_look(filename, "open", sys._getframe())


def _report_tests(owner: Any, name: str) -> None:
    """A test for a file raises no audit event, yet a job can wait for its answer, or take another branch."""
    test = getattr(owner, name)

    def reporting_test(path: Any, *args: Any, **kwargs: Any) -> Any:
        is_there = test(path, *args, **kwargs)
        try:
            # It may be there as another kind of file, or have been written only since the test.
            is_missed = not (is_there or (os.access(path, os.F_OK) and not test(path, *args, **kwargs)))
            report_look(path, "test", sys._getframe(1), is_missed)
        except Exception as error:
            raise_if_the_jobs(error)
        return is_there

    for attribute in ("__name__", "__qualname__", "__doc__"):
        setattr(reporting_test, attribute, getattr(test, attribute))
    reporting_test.__module__ = owner.__module__ if isinstance(owner, type) else owner.__name__
    setattr(owner, name, reporting_test)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    global _last_glob
    if event not in _EVENTS:
        return
    # An exception from here would fail the job's own call.
    try:
        if event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_PATH):
                report_look(arguments[0], "hold" if arguments[2] & os.O_RDWR else "open", sys._getframe(1))
            elif arguments[1] and arguments[2] & (os.O_TRUNC | os.O_EXCL):
                own_opens.before_a_write()
        elif event == "sys.excepthook":
            exceptions.report(arguments[2])
        elif event == "glob.glob":
            _last_glob = os.fsdecode(arguments[0])
        elif event in _GLOBS:
            _last_glob = os.path.join(arguments[0], "**" * event.endswith("rglob"), arguments[1])
        elif not lists_for_imports((caller := sys._getframe(1)).f_code.co_filename):
            report_look("." if arguments[0] is None else arguments[0], "list", caller)
    except Exception as error:
        raise_if_the_jobs(error)


def report_look(name: Any, how: Look, caller: FrameType, is_missed: bool = False) -> None:
    if isinstance(name, int):
        return
    path = os.fsdecode(name)
    if "-packages/" in path or path.startswith(_OF_THE_SYSTEM):
        return
    if path.endswith(".pyc") and "__pycache__/" in path:
        # An import whose bytecode is cached never opens its source.
        folder, _, cached = path.rpartition("__pycache__/")
        path = f"{folder}{cached.partition('.')[0]}.py"
    if path.startswith("/") and not is_on_disk(path):
        return
    path, status = _identify(path)
    if how in ("open", "hold") and status and not stat.S_ISREG(status.st_mode):
        return
    is_globbing = how == "list" and _last_glob and caller.f_code.co_filename.endswith(_GLOBBING_FILES)
    channel.send(
        Looked(
            time=time.monotonic(),
            path=path,
            how=how,
            size=None if is_missed or status is None else status.st_size,
            modified_ns=0 if is_missed or status is None else status.st_mtime_ns,
            pattern=os.path.abspath(_last_glob or "") if is_globbing else None,
            stack=trim_stack(channel.stack_of(caller)),
            busy_threads=_busy_threads(),
        )
    )


def _busy_threads() -> list[int]:
    """The main thread is never among them, since it may only be waiting for the one that looks."""
    threading = sys.modules.get("threading")
    threads = getattr(threading, "_active", {})
    if threading is None or len(threads) < 2:
        return []
    left_out = (threading.get_ident(), threading.main_thread().ident)
    return [
        thread.native_id
        for ident, frame in sys._current_frames().items()
        if ident not in left_out and not frame.f_code.co_filename.endswith(_WAITING_FILES)
        if (thread := threads.get(ident)) and thread.native_id
    ]


def _identify(path: str) -> tuple[str, os.stat_result | None]:
    """A path with its links resolved, and what lies there. The kernel does it faster than `realpath`."""
    try:
        fd = os.open(path, os.O_PATH)
    except OSError as error:
        if error.errno is None:
            # Such as the TimeoutError of a job's own alarm.
            raise
        folder, name = os.path.split(path.rstrip("/"))
        if not name or name == ".":
            return os.path.abspath(path), None
        return os.path.normpath(os.path.join(_identify(folder or ".")[0], name)), None
    try:
        return os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)"), os.fstat(fd)
    finally:
        os.close(fd)

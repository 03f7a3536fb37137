"""Runs a Python command line in this process, and ends it as the interpreter would."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import io
import os
import runpy
import signal
import sys
import threading
import types
from collections.abc import Callable, Container
from importlib.machinery import SourceFileLoader
from typing import NamedTuple, NoReturn

from distlab.agent.linux.kernel import libc


class Command(NamedTuple):
    kind: str
    """"script", "-m" or "-c"."""
    target: str
    arguments: list[str]

    def folder(self, cwd: str) -> str:
        """Where its imports look first."""
        return os.path.dirname(os.path.realpath(os.path.join(cwd, self.target))) if self.kind == "script" else cwd


def parse_command(argv: list[str]) -> Command | None:
    """None if the command has an option that only a new interpreter can honour."""
    words = argv[1:]
    while words[:1] == ["-u"]:
        words = words[1:]
    if len(words) > 1 and words[0] in ("-m", "-c"):
        return Command(words[0], words[1], words[2:])
    return Command("script", words[0], words[1:]) if words and not words[0].startswith("-") else None


def run(argv: list[str], imported_ahead: Container[str], on_success: Callable[[], object]) -> NoReturn:
    command = parse_command(argv)
    assert command is not None
    sys.orig_argv = argv
    status = 0
    try:
        _execute(command)
    except SystemExit as request:
        status = _status_of(request)
    except BaseException as error:
        _show(error)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if status == 0:
        on_success()
    _shut_down(status, imported_ahead)


def _execute(command: Command) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [command.target if command.kind == "script" else command.kind, *command.arguments]
    if command.kind == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "-c":
        sys.path.insert(0, "")
        exec(compile(command.target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        path = os.path.join(os.getcwd(), command.target)
        sys.path.insert(0, command.folder(os.getcwd()))
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _status_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) % 256
    print(request.code, file=sys.stderr)
    return 1


def _show(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    error.__traceback__ = traceback
    sys.audit("sys.excepthook", sys.excepthook, type(error), error, traceback)
    sys.excepthook(type(error), error, traceback)


def _shut_down(status: int, imported_ahead: Container[str]) -> NoReturn:
    """All that the job can notice of Python's exit. Taking torch apart as well would cost half a second."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for name in [name for name in sys.modules if name not in imported_ahead] + ["__mp_main__"]:
            sys.modules.pop(name, None)
        # The collector may close a file before the buffer in front of it, so buffers go first.
        _flush_files()
        gc.collect()
        _flush_files()
        libc.fflush(None)
    finally:
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status)


def _flush_files() -> None:
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [sys.stdout, sys.stderr, *(each for each in gc.get_objects() if type(each) in kinds)]:
        with contextlib.suppress(Exception):
            file.flush()

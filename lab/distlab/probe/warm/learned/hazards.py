"""Finds the imports that cannot be done ahead: a fork would lack what they made, or share what must be its own."""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from distlab.agent.linux import kernel, syscalls
from distlab.probe.warm import places, spying

NEVER_AHEAD = frozenset(
    ("cupy", "deepspeed", "grpc", "hivemind", "horovod", "jax", "jaxlib", "mpi4py", "pycuda", "ray", "tensorflow")
)
"""Their native code starts a runtime or reads variables where Python cannot see it."""
_ASKS_WHO_OR_WHERE = {
    "os": "getpid getppid getcwd getcwdb uname getlogin sched_getaffinity",
    "platform": "node",
    "pwd": "getpwuid getpwnam",
    "socket": "gethostname getfqdn",
    "uuid": "getnode",
}
_DRAWS = {"os": "urandom getrandom", "random": "_urandom"}
_ASKS_ABOUT_GPUS = {
    "torch.cuda": "is_available device_count _lazy_init",
    "torch.accelerator": "is_available device_count current_accelerator",
}
# These ask for their own ends, and keep no answer that differs between ranks.
_INNOCENT_ASKERS = ("logging", "platform", "psutil", "psutil._pslinux", "tempfile")
_REFUSED = {
    **dict.fromkeys(("os.fork", "os.forkpty", "os.exec", "os.posix_spawn", "os.system"), "starts a program"),
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link"), "changes files"),
    **dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto", "socket.getaddrinfo"), "uses the network"),
    **dict.fromkeys(("socket.gethostbyname", "socket.gethostbyaddr"), "uses the network"),
    "sys.addaudithook": "hooks into the interpreter",
}
# The standard library runs these to find a C library or the processor's name.
_HARMLESS_PROGRAMS = ("ldconfig", "uname")
_THE_SAME_EVERYWHERE = ("/usr/", "/lib", "/bin/", "/sbin/", "/opt/", "/etc/", "/proc/", "/sys/", "/dev/", sys.prefix)
_OF_ONE_NODE = ("/proc/net", "/proc/self/net", "/proc/sys/kernel/", "/sys/class/net", "/etc/host", "/dev/urandom")
# jemalloc, which Arrow brings, does without its thread after a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd\n",)


class Refused(PermissionError):
    """Keeps an import from doing what would outlast the interpreter that tries it."""


class _Arguments(list[str]):
    on_read: Callable[[], object]

    def __getitem__(self, index: Any) -> Any:
        self.on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.on_read()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.on_read()
        return super().__contains__(word)

    def __len__(self) -> int:
        self.on_read()
        return super().__len__()


class Hazards:
    def __init__(self, blame: Callable[[str], bool], on_absent: Callable[[str], object], has_gpus: bool) -> None:
        """`blame` hears what the running import does, and says if it counts. `on_absent` hears of paths not found."""
        self._blame = blame
        self._on_absent = on_absent
        self._has_gpus = has_gpus
        self._is_on = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if self._is_on:
                self._on_audit_event(event, arguments)

        sys.addaudithook(on_audit_event)
        arguments = _Arguments(sys.argv)
        arguments.on_read = lambda: self._blame("reads the command line")
        tables = [(_ASKS_WHO_OR_WHERE, "asks for"), (_DRAWS, "draws from")]
        with contextlib.ExitStack() as undo:
            for table, verb in tables + [(_ASKS_ABOUT_GPUS, "asks for")] * self._has_gpus:
                for module, names in table.items():
                    for name in names.split():
                        if hasattr(holder := sys.modules.get(module), name):
                            undo.enter_context(spying.on_calls(holder, name, self._asking(f"{verb} {module}.{name}")))
            undo.enter_context(spying.on_calls(random.Random, "seed", self._on_seed))
            undo.enter_context(spying.on_calls(os, "stat", lambda path, **_: self._on_look(path, "test")))
            undo.enter_context(spying.on_calls(random, "seed", lambda *_, **__: self._blame("sets the seed")))
            undo.enter_context(spying.replacing(tempfile, "tempdir", tempfile.gettempdir()))
            undo.enter_context(spying.on_calls(tempfile, "gettempdir", _read_what_names_the_temporary_folder))
            undo.enter_context(spying.replacing(sys, "argv", arguments))
            self._is_on = True
            try:
                yield
            finally:
                self._is_on = False
                arguments.on_read = lambda: None

    def vital_signs(self) -> dict[str, object]:
        """What no import may leave changed, each under the words for a change of it."""
        was_on, self._is_on = self._is_on, False
        try:
            return _signs_of_the_process() | _signs_of_libraries()
        finally:
            self._is_on = was_on

    def _asking(self, what: str) -> Callable[..., None]:
        def note(*_: object, **__: object) -> None:
            if self._is_on and sys._getframe(2).f_globals.get("__name__") not in _INNOCENT_ASKERS:
                self._blame(what)

        return note

    def _on_seed(self, _: object, a: object = None, version: int = 2) -> None:
        if a is None:
            self._blame("draws a seed")

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        reason = _REFUSED.get(event)
        if event == "subprocess.Popen" and os.path.basename(os.fsdecode(arguments[0])) not in _HARMLESS_PROGRAMS:
            reason = "starts a program"
        elif event == "open" and not isinstance(arguments[0], int) and arguments[0] != os.devnull:
            if arguments[2] & syscalls.WRITE_FLAGS:
                reason = "changes files"
            else:
                self._on_look(arguments[0], "read")
        elif event in ("os.listdir", "os.scandir") and "importlib" not in sys._getframe(2).f_code.co_filename:
            self._on_look(arguments[0] or ".", "read")
        if reason and "__pycache__" not in str(arguments[:1]) and self._blame(reason):
            raise Refused(f"an import that {reason} is not done ahead")

    def _on_look(self, name: Any, how: str) -> None:
        if not self._is_on or not isinstance(name, str | bytes | os.PathLike):
            return
        if places.is_installed(path := os.fsdecode(name)) or path.startswith("/.distlab/"):
            return
        if path.startswith(_OF_ONE_NODE):
            self._blame(f"reads {path}")
        elif not os.access(path, os.F_OK):
            self._on_absent(path)
        elif how == "read" and not path.startswith(_THE_SAME_EVERYWHERE) and path not in sys.path:
            self._blame(f"reads {path}")


def _read_what_names_the_temporary_folder() -> None:
    """`tempfile` does so only once."""
    for name in ("TMPDIR", "TEMP", "TMP"):
        os.environ.get(name)


def _signs_of_the_process() -> dict[str, object]:
    status = kernel.read_status("self")
    # glibc takes signals 32 and 33 for itself with its first thread.
    signals = [int(status.get(field, "0"), 16) & ~(3 << 31) for field in ("SigCgt", "SigIgn", "SigBlk")]
    return {
        "starts a thread": set() if status.get("Threads") == "1" else _other_threads(),
        "keeps a file or a socket open": os.listdir("/proc/self/fd"),
        "handles a signal": (signals, signal.getsignal(signal.SIGINT), signal.getitimer(signal.ITIMER_REAL)),
        "changes folder": os.readlink("/proc/self/cwd"),
        "changes the import path": list(sys.path),
        "replaces a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "hooks into the interpreter": (sys.excepthook, sys.gettrace(), sys.getprofile()),
    }


def _other_threads() -> set[str]:
    threads = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if thread != os.readlink("/proc/self") and name.read() not in _HARMLESS_THREADS:
                threads.add(thread)
    return threads


def _signs_of_libraries() -> dict[str, object]:
    signs: dict[str, object] = {}
    if logging := sys.modules.get("logging"):
        signs["sets up logging"] = (list(logging.root.handlers), logging.root.level)
    if context := sys.modules.get("multiprocessing.context"):
        signs["chooses how processes start"] = context._default_context._actual_context
    if (numpy := sys.modules.get("numpy.random")) and hasattr(numpy, "get_state"):
        _, key, position, *_ = numpy.get_state()
        signs["sets or draws numpy's random numbers"] = (key.tobytes(), position)
    if (torch := sys.modules.get("torch")) and hasattr(torch, "default_generator"):
        state = torch.default_generator.get_state()
        signs["sets or draws torch's random numbers"] = ctypes.string_at(state.data_ptr(), state.numel())
        signs["changes torch's defaults"] = (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )
    return signs

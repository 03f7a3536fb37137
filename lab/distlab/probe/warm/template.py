"""The warm interpreter. It imports libraries once, and then forks a process for each request on its stdin."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import signal
import socket
import sys
import weakref
from typing import NoReturn

from distlab.agent.linux import kernel, syscalls
from distlab.probe import startup
from distlab.probe.warm import inheriting, places, program, reset, shared_locks
from distlab.probe.warm.can_fork import ForkGuard
from distlab.probe.warm.learned.deriving import Offspring
from distlab.probe.warm.learned.importing import Importer
from distlab.probe.warm.learned.shelf import Shelf
from distlab.protocol import ledger, warm
from distlab.protocol.message import Message
from distlab.protocol.requests import User

_DEFAULT_MODULES = (
    "numpy.random",
    "torch",
    "torch.distributed.run",
    "torch._dynamo",
    "torch.profiler._cupti_monitor",
    "encodings.idna",
    *(f"distlab.checks.training.{part}" for part in ("data_probe", "replicas_probe")),
    "distlab.probe.torch.store_knock",
    "distlab.probe.torch.observer",
    "distlab.probe.torch.gpu_demand",
    *(f"distlab.probe.training.{part}" for part in ("inputs", "loaders", "weights")),
    *(f"distlab.probe.gpus.{part}" for part in ("limits", "models", "queries", "streams", "tensors")),
)
_MOST_DESCRIPTORS = 253
_NODE_NAMESPACES = kernel.NEW_MOUNTS | kernel.NEW_UTS | kernel.NEW_IPC | kernel.NEW_NET


def main() -> NoReturn:
    del sys.path[0]
    # On namespaces a template is in no node, and so has no `sitecustomize`.
    startup.mend_faked_sleep()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    Template(requests).serve()


class Template:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._guard = ForkGuard()
        self._offspring = Offspring()
        self._shelf, self._ready = Shelf(), warm.Ready()
        with ledger.entering_imports(), self._guard.watching_imports():
            for name in _DEFAULT_MODULES:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
            before = dict(os.environ)
            self._remarks = [problem for name in sys.argv[1:] if (problem := _import_library(name))]
        self._set_by_imports = {name: value for name, value in os.environ.items() if name not in before}
        self._settle()

    def _settle(self) -> None:
        """Does once what each fork would otherwise do."""
        self._imported_ahead = {*sys.modules, *self._shelf.owners} - {"__main__"}
        self._environment = dict(os.environ)
        _spare_torchs_operators()
        shared_locks.find()
        # Each fork must empty this cache, and to free a full one there would copy a thousand pages.
        sys.path_importer_cache.clear()
        # Frozen objects are never visited by the collector, so their pages stay shared between forks.
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def serve(self) -> NoReturn:
        while True:
            data, fds, _, _ = socket.recv_fds(self._requests, 1 << 20, _MOST_DESCRIPTORS)
            if not data:
                os._exit(0)
            request = warm.unpack(data, Message)
            if isinstance(request, warm.Fork):
                self._fork_rank(request, fds[0], fds[1:])
            elif isinstance(request, warm.Enter) and request.lesson is None:
                self._fork_for_agent(request.user, fds)
            elif isinstance(request, warm.Enter) and (pupil := self._offspring.pass_on(request, fds, self._requests)):
                self._requests, self._shelf, self._ready = pupil
                self._settle()
                continue
            for fd in fds:
                os.close(fd)

    def _fork_for_agent(self, user: User | None, fds: list[int]) -> None:
        """The fork is that agent's own warm interpreter from then on."""
        if _fork_into_node(fds[1], user) if user else os.fork() == 0:
            self._offspring.close()
            self._requests.close()
            self._requests = socket.socket(fileno=fds.pop(0))
            with contextlib.suppress(OSError):
                self._requests.send(warm.pack(self._ready))

    def _fork_rank(self, request: warm.Fork, gate: int, fds: list[int]) -> None:
        argv, cwd = request.argv, request.cwd
        reply = warm.Forked(why_not=self._guard.why_not(argv, request.env, cwd), remarks=self._remarks)
        if not reply.why_not and (command := program.parse_command(argv)):
            import_path = self._guard.import_path(request.env, cwd)
            reply.outdated = list(self._shelf.outdated_for(request.env, cwd, [command.folder(cwd), *import_path]))
            reply.pid = None if reply.outdated else os.fork()
            if reply.pid == 0:
                sys.path[:] = import_path
                self._become_rank(request, gate, fds)
        self._requests.send(warm.pack(reply))

    def _become_rank(self, request: warm.Fork, gate: int, fds: list[int]) -> NoReturn:
        self._requests.close()
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not os.read(gate, 1):
            os._exit(0)
        os.close(gate)
        if request.legacy:
            inheriting.take_descriptors(request.legacy["fds"], fds)
            inheriting.take_settings(request.legacy)
        else:
            inheriting.take_descriptors([0, 1, 2], [os.dup(0), fds[0], os.dup(fds[0])])
        os.chdir(request.cwd)
        varying = sorted(name for name, value in request.env.items() if self._environment.get(name) != value)
        reset.reset_process(self._set_by_imports | request.env)
        syscalls.install_filter(request.seccomp)
        importer = Importer(request.job, self._shelf, varying)
        startup.install()
        program.run(request.argv, self._imported_ahead, importer.tell_success)


def _import_library(name: str) -> str | None:
    """Imports an installed library, or says why not. The job's own code must be read afresh each run."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
        if not (places.is_library(spec) or name.startswith("distlab.")):
            return f"{name} was not imported ahead: it is not an installed library"
        importlib.import_module(name)
    except Exception as error:
        return f"{name} was not imported ahead: {type(error).__name__}: {error}"
    return None


def _spare_torchs_operators() -> None:
    """At exit torch unregisters its own operators, which no job can notice and which takes 40 ms in every fork."""
    for finalizer, details in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if getattr(details.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def _fork_into_node(node: int, user: User) -> bool:
    """True in the fork."""
    with open("/proc/self/ns/pid") as own:
        try:
            kernel.setns(node, kernel.NEW_PID)
            is_fork = os.fork() == 0
        except OSError:
            # The node has gone already.
            is_fork = False
        if not is_fork:
            kernel.setns(own.fileno(), kernel.NEW_PID)
            return False
    ledger.let_go()
    try:
        kernel.setns(node, _NODE_NAMESPACES)
    except OSError:
        os._exit(0)
    kernel.become_user(*user)
    return True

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
import sysconfig
import weakref
from typing import NoReturn

from distlab.agent.linux import kernel, syscalls
from distlab.probe import startup
from distlab.probe.warm import program, reset
from distlab.probe.warm.can_fork import ForkGuard
from distlab.protocol import ledger, warm
from distlab.protocol.message import Message
from distlab.protocol.requests import User

_DEFAULT_MODULES = (
    "numpy.random",
    "torch",
    "torch.distributed.run",
    "torch._dynamo",
    "distlab.probe.torch.observer",
    "distlab.probe.torch.gpu_demand",
    *(f"distlab.probe.training.{part}" for part in ("inputs", "loaders", "weights")),
    *(f"distlab.probe.gpus.{part}" for part in ("limits", "models", "queries", "streams", "tensors")),
)
_NODE_NAMESPACES = kernel.NEW_MOUNTS | kernel.NEW_UTS | kernel.NEW_IPC | kernel.NEW_NET


def main() -> NoReturn:
    del sys.path[0]
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    guard = ForkGuard()
    with ledger.entering_imports(), guard.watching_imports():
        for name in _DEFAULT_MODULES:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        before = dict(os.environ)
        remarks = [problem for name in sys.argv[1:] if (problem := _import_library(name))]
    set_by_imports = {name: value for name, value in os.environ.items() if name not in before}
    _spare_torchs_operators()
    # Each fork must empty this cache, and to free a full one there would copy a thousand pages.
    sys.path_importer_cache.clear()
    # Frozen objects are never visited by the collector, so their pages stay shared between forks.
    gc.freeze()
    request, output, gate = _serve(requests, guard, remarks)
    requests.close()
    request.env = set_by_imports | request.env
    _become_rank(request, output, gate)


def _import_library(name: str) -> str | None:
    """Imports an installed library, or says why not. The job's own code must be read afresh each run."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or []), ""))
        installed = ("-packages/", sysconfig.get_path("stdlib") + "/", "/.distlab/", "built-in", "frozen")
        if not place or not any(mark in place for mark in installed):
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


def _serve(requests: socket.socket, guard: ForkGuard, remarks: list[str]) -> tuple[warm.Fork, int, int]:
    """Returns only in a fork that is to run a command."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        data, fds, _, _ = socket.recv_fds(requests, 1 << 20, 2)
        if not data:
            os._exit(0)
        request = warm.unpack(data, Message)
        if isinstance(request, warm.EnterNode):
            if _fork_into_node(fds[1], request.user):
                requests.close()
                requests.__init__(fileno=fds.pop(0))  # type: ignore[misc]
        elif isinstance(request, warm.Fork):
            reason = guard.why_not(request.argv, request.env, request.cwd)
            pid = None if reason else os.fork()
            if pid == 0:
                return request, fds[0], fds[1]
            requests.send(warm.pack(warm.Forked(pid=pid, why_not=reason, remarks=remarks)))
        for fd in fds:
            os.close(fd)


def _fork_into_node(node: int, user: User) -> bool:
    """True in the fork, which is that node's own warm interpreter from then on."""
    try:
        kernel.setns(node, kernel.NEW_PID)
        if os.fork():
            return False
    except OSError:
        # The node has gone already.
        return False
    ledger.let_go()
    kernel.setns(node, _NODE_NAMESPACES)
    kernel.become_user(*user)
    return True


def _become_rank(request: warm.Fork, output: int, gate: int) -> NoReturn:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not os.read(gate, 1):
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.close(gate)
    os.chdir(request.cwd)
    reset.reset_process(request.env)
    syscalls.install_filter(request.seccomp)
    startup.install()
    program.run(request.argv)

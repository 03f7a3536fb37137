"""The agent: it serves the lab's requests, and exits when their stream closes, taking its node with it."""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from distlab.agent import disk
from distlab.agent.linux import kernel, syscalls
from distlab.agent.loop import Loop
from distlab.agent.net import network
from distlab.agent.net.dns import NameServer
from distlab.agent.process import rank_proxy
from distlab.agent.process.output import Output
from distlab.agent.process.probe_link import ProbeLink
from distlab.agent.process.spawning import Spawner, User
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import Tracer, require_tracing
from distlab.agent.process.tunnels import Tunnels, open_terminal
from distlab.agent.process.warm_starts import WarmStarts
from distlab.agent.watch.dials import DialWatch
from distlab.agent.watch.files import FileWatch
from distlab.agent.watch.ports import PortWatch
from distlab.agent.watch.processes import ProcessWatch
from distlab.protocol import wire

Reply = Callable[..., None]
_SNAPSHOT_PATIENCE_S = 2


class Agent:
    """Each `do_NAME` serves the request NAME, and calls `reply` once, now or later."""

    def __init__(self, loop: Loop, settings: wire.Message, templates: list[int]) -> None:
        self._loop = loop
        self._user: User = (settings["uid"], settings["gid"], settings["groups"])
        self._pids_to_skip = settings["pids_to_skip"]
        disk.install_kit()
        disk.prepare(settings, self._user)
        self._relay = network.configure(loop, settings["network"])
        self._processes = ProcessTable(loop, settings["node"])
        self._tracer = Tracer(loop, self._processes)
        self._output = Output(loop)
        self._names = NameServer(loop)
        self._tunnels = Tunnels(loop)
        self._probes = ProbeLink(loop, self._processes, self._output)
        self._spawner = Spawner(self._processes, self._tracer, self._output, self._user)
        self._warm = WarmStarts(loop, self._spawner, templates)
        self._probes.handlers.update({"tunnel": self._tunnels.open, "stand-in": self._on_stand_in})
        self._tracer.hold_signal = self._probes.hold_signal
        self._processes.before_exit += [
            lambda _: self._probes.drain(),
            self._output.finish,
            lambda process: self._dials.give_up(process),
        ]

    def do_begin(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        """Gets ready for a run, with its own watchers."""
        if request["watched"]:
            require_tracing()
        for path in request["folders"]:
            disk.make_folder(path, self._user)
        self._began_ns = time.time_ns() - 10_000_000
        self._files = FileWatch(self._loop, request)
        self._ports = PortWatch(self._loop, self._processes, request)
        self._dials = DialWatch(self._loop, self._ports, self._names)
        watches = (self._files, self._ports, self._dials, ProcessWatch(self._processes))
        self._tracer.watchers = {name: each for watch in watches for name, each in watch.watchers().items()}
        self._spawner.filter = syscalls.build_filter(list(self._tracer.watchers)) if request["watched"] else None
        self._probes.reads.clear()
        reply(clock=time.monotonic())

    def do_put(self, request: wire.Message, data: bytes, reply: Reply) -> None:
        disk.put(request, data, self._user)
        reply()

    def do_write(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        disk.write_text(request["path"], request["text"])
        reply()

    def do_spawn(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        self._start(request, None, lambda process: reply(process=process.id))

    def _start(self, request: wire.Message, parent: NodeProcess | None, then: Callable[[NodeProcess], None]) -> None:
        if self._pids_to_skip:
            kernel.skip_pids(self._pids_to_skip)
            self._pids_to_skip = 0
        if request.get("warm"):
            self._warm.spawn(request, parent, then)
        else:
            then(self._spawner.spawn(request, parent))

    def _on_stand_in(self, stand_in: NodeProcess, message: wire.Message, fds: list[int]) -> None:
        def connect(real: NodeProcess) -> None:
            rank_proxy.connect(self._loop, self._processes, stand_in, fds[0], real)

        self._start({**message, "job": stand_in.job}, stand_in, connect)

    def do_warm_up(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        self._warm.prepare(request)
        reply()

    def do_terminal(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        """Runs a command on a new pseudo-terminal, whose other end becomes a tunnel."""
        master, terminal = open_terminal(request["size"], self._user[0])
        process = self._spawner.spawn(request, terminal=terminal)
        self._tunnels.open(process, {"purpose": "terminal", "ticket": request["ticket"]}, [master])
        reply(process=process.id)

    def do_tunnel(self, request: wire.Message, data: bytes, reply: Reply) -> None:
        self._tunnels.write(request, data)
        reply()

    def do_run(self, request: wire.Message, data: bytes, reply: Reply) -> None:
        """Runs a helper of the lab's, unwatched and outside the history, and replies with its output."""
        streams = tuple(kernel.memory_file(name) for name in ("in", "out", "err"))
        os.pwrite(streams[0], data, 0)
        pid = os.fork()
        if pid == 0:
            self._spawner.become(request["argv"], request, (streams[0], streams[1], streams[2]))
        pidfd = kernel.pidfd_open(pid)

        def on_exit() -> None:
            self._loop.forget(pidfd)
            out, err = (os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace") for fd in streams[1:])
            for fd in (pidfd, *streams):
                os.close(fd)
            reply(out=out, err=err[-4000:])

        self._loop.watch(pidfd, on_exit)

    def do_signal(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        spared = self._processes.select(roots=request.get("spare", []))
        chosen = self._processes.select(request.get("job"), request.get("roots"))
        chosen = [process for process in chosen if process not in spared]
        number = getattr(signal, request["signal"])
        if number == signal.SIGKILL:
            # No process gets to see another one die, as when the power goes.
            self._processes.signal(chosen, signal.SIGSTOP)
            self._warm.cancel(request.get("job"), request.get("roots"))
        self._processes.signal(chosen, number)
        reply(processes=[process.id for process in chosen])

    def do_poll(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        self._probes.poll(request["job"])
        reply()

    def do_snapshot(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        """Records where each Python process of a job is."""
        left = {process for process in self._processes.select(request["job"]) if process.is_probed}

        def finish(process: NodeProcess, stack: list[Any]) -> None:
            if stack:
                self._loop.emit("snapshot", process=process.id, stack=stack)
            left.discard(process)
            if not left:
                reply()

        def ask(process: NodeProcess) -> None:
            def by_signal() -> None:
                self._tracer.take_stack(process, lambda stack: finish(process, stack))

            if not self._probes.snapshot(process, by_signal, _SNAPSHOT_PATIENCE_S):
                by_signal()

        if not left:
            reply()
        for process in list(left):
            ask(process)

    def do_listeners(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        reply(listeners=self._ports.listeners(request["job"]))

    def do_link(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        assert self._relay is not None
        self._relay.set_rules(request["rules"])
        reply()

    def do_fill_disk(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        self._files.is_full = request["full"]
        reply()

    def do_clear_memory(self, _: wire.Message, __: bytes, reply: Reply) -> None:
        disk.clear_shared_memory()
        reply()

    def do_reads(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        """Emits the reads of those paths, and the listings of their folders."""
        paths = set(request["paths"])
        for read in self._probes.reads.values():
            if read["path"] in paths:
                self._loop.emit("file-read", **read)
        reply()

    def do_collect(self, request: wire.Message, _: bytes, reply: Reply) -> None:
        is_watched = self._spawner.filter is not None
        paths = self._files.written if is_watched else disk.modified_since(request["folders"], self._began_ns)
        disk.send_files(self._loop, paths, request)
        reply(is_full=disk.is_full("/tmp"))

    def do_reset(self, _: wire.Message, __: bytes, reply: Reply) -> None:
        """Undoes a run that is over, and says whether the node is as good as new."""
        self._ports.close()
        disk.remove([*self._files.written, *reversed(self._files.folders_made)])
        disk.clear_shared_memory()
        reply(is_clean=not (self._files.has_changed_old_files or self._processes.by_pid))


class _Server:
    def __init__(self, loop: Loop, greeting: wire.Message, templates: list[int]) -> None:
        self._loop = loop
        self._greeting = greeting
        self._templates = templates
        self._decoder = wire.Decoder()
        self._agent: Agent | None = None

    def on_data(self, data: bytes) -> None:
        for request, payload in self._decoder.feed(data):
            self._serve(request, payload)

    def _serve(self, request: wire.Message, payload: bytes) -> None:
        def reply(**fields: Any) -> None:
            if "id" in request:
                self._loop.send({"reply": request["id"], **fields})

        if self._agent is None:
            self._agent = Agent(self._loop, request, self._templates)
            reply(**self._greeting)
        else:
            getattr(self._agent, f"do_{request['request']}")(request, payload, reply)


def serve(read_fd: int, write_fd: int, greeting: wire.Message, templates: list[int]) -> NoReturn:
    """The first request sets the node up, and gets `greeting`. `templates` lead to shared warm interpreters."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    loop = Loop(read_fd, write_fd)
    try:
        loop.run(_Server(loop, greeting, templates).on_data)
    except Exception as error:
        loop.send({"crash": str(error) if isinstance(error, OSError) else traceback.format_exc()})
        loop.flush()
    finally:
        os._exit(1)


def main() -> NoReturn:
    """Serves on standard input and output, which jobs and stray prints must then not reach."""
    read_fd, write_fd = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    serve(read_fd, write_fd, {}, [])

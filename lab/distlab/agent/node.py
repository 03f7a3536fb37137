"""A node that is set up: its parts, and what each of the lab's requests does to them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from distlab.agent import disk
from distlab.agent.linux import kernel, syscalls
from distlab.agent.loop import Loop
from distlab.agent.net import network
from distlab.agent.net.clock import ClockComparison, clock_identity
from distlab.agent.net.dns import NameServer
from distlab.agent.process import activity, rank_proxy
from distlab.agent.process.output import OutputPipes
from distlab.agent.process.probe_link import ProbeLink
from distlab.agent.process.spawning import Spawner
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.take_over import TakeOvers
from distlab.agent.process.tracer import Tracer, require_tracing
from distlab.agent.process.tunnels import Tunnels, open_terminal
from distlab.agent.process.warm_starts import WarmStarts
from distlab.agent.watch.dials import DialWatch
from distlab.agent.watch.files import FileWatch
from distlab.agent.watch.locks import LockWatch
from distlab.agent.watch.ports import PortWatch
from distlab.agent.watch.programs import ProgramWatch
from distlab.agent.watch.reads import HeldReads
from distlab.agent.watch.signals import SignalWatch
from distlab.protocol import requests
from distlab.protocol.events import Snapshot, Stack
from distlab.protocol.probe_channel import LAST_WORDS, StartRank
from distlab.protocol.reports import TerminalTunnel
from distlab.protocol.requests import Reply, Request, User

if TYPE_CHECKING:
    from distlab.agent.nfs.views import Views

_SNAPSHOT_PATIENCE_S = 2


class Node:
    def __init__(self, loop: Loop, settings: requests.SetUp, templates: list[int]) -> None:
        self._loop = loop
        self._user: User = (settings.uid, settings.gid, settings.groups)
        self._pids_to_skip = settings.pids_to_skip
        disk.install_kit()
        disk.prepare(settings, self._user)
        self._has_ipv6 = bool(settings.network and 6 in settings.network["families"])
        self._relay = network.configure(loop, settings.network) if settings.network else None
        self._processes = ProcessTable(loop, settings.node)
        self._tracer = Tracer(loop, self._processes)
        self._output = OutputPipes(loop)
        self._names = NameServer(loop)
        self._tunnels = Tunnels(loop)
        self._reads = HeldReads(loop, settings.node)
        self._probes = ProbeLink(
            loop,
            self._processes,
            self._output,
            self._tunnels,
            self._reads.add,
            lambda process, report: self._files.on_mapped_write(process, report),
            self._start_rank,
        )
        self._spawner = Spawner(self._processes, self._tracer, self._output, self._user)
        self._warm = WarmStarts(loop, self._spawner, templates)
        self._probes.on_take_over = TakeOvers(loop, self._processes, self._tracer, self._warm).hear
        self._nfs: Views | None = None
        self._tracer.hold_signal = self._probes.hold_signal
        self._processes.before_exit += [
            self._probes.finish,
            self._output.finish,
            lambda process: self._dials.give_up(process),
            lambda process: self._files.settle(process),
        ]

    def serve(self, request: Request[Any]) -> None:
        """Replies once, now or later."""
        reply = self._loop.reply
        match request:
            case requests.Begin():
                self._begin(request)
                reply(request, requests.Clock(monotonic=time.monotonic()))
            case requests.CompareClocks():
                self._clock = ClockComparison(self._loop, (request.address, request.port) if request.address else None)
                reply(request, requests.ClockPort(port=self._clock.port, identity=clock_identity()))
            case requests.ReadClock():
                lead, is_cut_off = self._clock.lead, self._clock.is_cut_off
                reply(request, requests.Clock(monotonic=time.monotonic(), lead=lead, is_cut_off=is_cut_off))
            case requests.CountMemoryKills():
                reply(request, requests.MemoryKills(count=kernel.memory_kills()))
            case requests.WarmUp():
                self._warm.prepare(request, lambda: reply(request, Reply()))
            case requests.Spawn():
                self._spawn(request)
            case requests.OpenTerminal():
                reply(request, requests.Started(process=self._open_terminal(request).id))
            case requests.RunHelper():
                self._run_helper(request)
            case requests.Signal():
                reply(request, requests.Signalled(processes=[each.id for each in self._signal(request)]))
            case requests.Warn():
                reply(request, requests.Signalled(processes=[each.id for each in self._processes.warn(request)]))
            case requests.AskForCalls():
                self._ask_for_calls(request)
            case requests.TakeSnapshots():
                self._take_snapshots(request)
            case requests.LookAtJob():
                activity.look_at(
                    self._processes.select(request.job),
                    request.stacks_of,
                    self._tracer,
                    lambda found: reply(request, requests.Activities(processes=found)),
                )
            case requests.FindListeners():
                reply(request, requests.Listeners(listeners=self._ports.listeners(request.job)))
            case requests.StandStill():
                reply(request, requests.Stillness(is_so=self._files.slow_disk.stand_still(self._processes.select())))
            case requests.SendFiles():
                self._send_files(request)
                reply(request, requests.DiskState(is_full=disk.is_full("/tmp")))
            case requests.MountNfs():
                reply(request, requests.Mounted(refusal=self._mount_nfs(request)))
            case requests.Reset():
                reply(request, requests.NodeState(is_as_new=self._reset()))
            case _:
                self._obey(request)
                reply(request, Reply())

    def _obey(self, request: Request[Reply]) -> None:
        """The requests whose reply says only that they are done."""
        match request:
            case requests.PutFile():
                disk.put(request, self._user)
            case requests.WriteText():
                disk.write_text(request.path, request.text)
            case requests.ToTunnel():
                self._tunnels.write(request)
            case requests.Poll():
                self._probes.poll(request.job)
            case requests.SetLink() if self._relay:
                self._relay.set_rules(request.rules)
            case requests.FillDisk():
                self._files.is_full = request.is_full
            case requests.HoldSaves():
                self._files.saves.add(request)
            case requests.ReleaseSaves():
                self._files.saves.release(request.watch)
            case requests.EndWriteDelay():
                self._files.slow_disk.end(request.number)
            case requests.ClearMemory():
                disk.clear_shared_memory()
            case requests.ForgetNfsCache():
                if self._nfs:
                    self._nfs.forget()
            case requests.SendReads():
                self._reads.emit(set(request.paths))
            case _:
                raise ValueError(f"this agent cannot serve `{request.TAG}`")

    def _mount_nfs(self, request: requests.MountNfs) -> str | None:
        from distlab.agent.nfs.views import Views

        try:
            self._nfs = Views(self._loop, self._processes, self._tracer, request, self._user)
        except OSError as error:
            return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        return None

    def _begin(self, request: requests.Begin) -> None:
        if request.watched:
            require_tracing()
        for path in request.folders:
            disk.make_folder(path, self._user)
        self._began_ns = time.time_ns() - 10_000_000
        locks = LockWatch(self._loop, self._probes.drain)
        self._files = FileWatch(self._loop, request.checked_paths, request.settings, locks, self._tracer)
        self._probes.take_own_opens = self._files.take_own_opens
        if self._nfs:
            locks.unlisted, self._files.is_on_nfs = self._nfs.locks_of, True
        self._ports = PortWatch(self._loop, self._processes, request.settings, self._has_ipv6)
        self._dials = DialWatch(self._loop, self._ports, self._names)
        of_processes = (SignalWatch(self._processes), ProgramWatch(self._processes))
        watches = (self._files, locks, self._ports, self._dials, *of_processes)
        self._tracer.watchers = {name: each for watch in watches for name, each in watch.watchers().items()}
        self._tracer.on_broken_pipe = self._dials.on_broken_pipe
        self._spawner.filter = syscalls.build_filter(list(self._tracer.watchers)) if request.watched else None
        self._reads.clear()

    def _spawn(self, request: requests.Spawn) -> None:
        self._start(request, None, lambda process: self._loop.reply(request, requests.Started(process=process.id)))

    def _start(self, request: requests.Spawn, parent: NodeProcess | None, then: Callable[[NodeProcess], None]) -> None:
        if self._pids_to_skip:
            kernel.skip_pids(self._pids_to_skip)
            self._pids_to_skip = 0
        if request.is_warm:
            self._warm.spawn(request, parent, then)
        else:
            then(self._spawner.spawn(request, parent))

    def _start_rank(self, proxy: NodeProcess, wish: StartRank, signals: int) -> None:
        request = requests.Spawn(
            job=proxy.job, argv=wish.argv, env=wish.env, cwd=wish.cwd, identity=wish.identity, is_warm=wish.is_warm
        )

        def pass_on(real: NodeProcess, number: int) -> None:
            self._processes.signal(self._processes.select(roots=[real.id]), number, proxy.signalled_by or proxy.id)

        self._start(request, proxy, lambda real: rank_proxy.connect(self._loop, signals, real, partial(pass_on, real)))

    def _open_terminal(self, request: requests.OpenTerminal) -> NodeProcess:
        master, terminal = open_terminal(request.size, self._user[0])
        command = requests.Spawn(job=request.job, argv=request.argv, env=request.env, cwd=request.cwd)
        process = self._spawner.spawn(command, terminal=terminal)
        self._tunnels.open(process, TerminalTunnel(ticket=request.ticket), master)
        return process

    def _run_helper(self, request: requests.RunHelper) -> None:
        stdin, stdout, stderr = (kernel.memory_file(name) for name in ("in", "out", "err"))
        os.pwrite(stdin, request.stdin.encode(), 0)
        pid = os.fork()
        if pid == 0:
            self._spawner.become(request.argv, request, (stdin, stdout, stderr))
        pidfd = kernel.pidfd_open(pid)

        def on_exit() -> None:
            self._loop.forget(pidfd)
            out, err = (os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace") for fd in (stdout, stderr))
            for fd in (pidfd, stdin, stdout, stderr):
                os.close(fd)
            self._loop.reply(request, requests.HelperOutput(out=out, err=err[-4000:]))

        self._loop.watch(pidfd, on_exit)

    def _signal(self, request: requests.Signal) -> list[NodeProcess]:
        spared = self._processes.select(roots=request.spare)
        chosen = [each for each in self._processes.select(request.job, request.roots) if each not in spared]
        number = getattr(signal, request.signal)
        if number == signal.SIGKILL:
            # No process gets to see another one die, as when the power goes.
            self._processes.signal(chosen, signal.SIGSTOP)
            self._warm.cancel(request.job, request.roots)
        self._processes.signal(chosen, number)
        return chosen

    def _ask_for_calls(self, request: requests.AskForCalls) -> None:
        left: set[NodeProcess] = set()

        def finish(process: NodeProcess) -> None:
            left.discard(process)
            if not left:
                self._loop.reply(request, Reply())

        for process in self._processes.select(request.job):
            if self._probes.snapshot(process, partial(finish, process), _SNAPSHOT_PATIENCE_S, LAST_WORDS):
                left.add(process)
        if not left:
            self._loop.reply(request, Reply())

    def _take_snapshots(self, request: requests.TakeSnapshots) -> None:
        left = {process for process in self._processes.select(request.job) if process.is_probed}

        def finish(process: NodeProcess, stack: Stack) -> None:
            if stack:
                self._loop.emit(Snapshot(process=process.id, stack=stack))
            left.discard(process)
            if not left:
                self._loop.reply(request, Reply())

        def ask(process: NodeProcess) -> None:
            def by_signal() -> None:
                self._tracer.take_stack(process, lambda stack: finish(process, stack))

            if not self._probes.snapshot(process, by_signal, _SNAPSHOT_PATIENCE_S):
                by_signal()

        if not left:
            self._loop.reply(request, Reply())
        for process in list(left):
            ask(process)

    def _send_files(self, request: requests.SendFiles) -> None:
        if self._nfs:
            self._nfs.stop_caching()
        self._files.settle()
        is_watched = self._spawner.filter is not None
        paths = self._files.written if is_watched else disk.modified_since(request.folders, self._began_ns)
        disk.send_files(self._loop, paths, request)

    def _reset(self) -> bool:
        self._ports.close()
        self._files.settle()
        disk.remove([*self._files.written, *reversed(self._files.folders_made)])
        disk.clear_shared_memory()
        return not (self._files.has_changed_old_files or self._processes.by_pid or self._nfs)

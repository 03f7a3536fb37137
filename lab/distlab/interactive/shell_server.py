"""Opens shells in a cluster for `distlab shell`. What they do stays out of the run's history."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distlab.base.errors import LabError
from distlab.cluster.environment import job_environment
from distlab.cluster.tunnel import Tunnel
from distlab.execution.live_run import LiveRun
from distlab.interactive.listing import Listing, digest_of
from distlab.interactive.shell_messages import KINDS, OpenShell, Resize, ShellData, ShellEnded
from distlab.protocol import wire
from distlab.protocol.events import Exited, Spawned
from distlab.protocol.message import Message, build
from distlab.protocol.reports import TerminalTunnel, TunnelClosed, TunnelData, TunnelOpened
from distlab.protocol.requests import OpenTerminal
from distlab.runtimes.scratch import Scratch

# No scenario can give a job this name.
_JOB = "(shell)"
_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash --norc; exec sh"]
# A process in the background can keep the terminal open after the shell has gone.
_LAST_OUTPUT_S = 1.0


@dataclass
class _Visit:
    client: socket.socket
    opened: threading.Event = dataclasses.field(default_factory=threading.Event)
    tunnel: Tunnel | None = None
    exit: Exited | None = None
    heard_at: float = 0.0

    def tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):
            self.client.sendall(wire.encode(message))
        self.heard_at = time.monotonic()

    def hang_up(self) -> None:
        self.opened.set()
        with contextlib.suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)


class ShellServer:
    def __init__(self, live: LiveRun, run_folder: Path | None, undo: contextlib.ExitStack) -> None:
        """Raises OSError or LabError if there is no place for its socket. `undo` takes it down."""
        self._live = live
        self._tickets = itertools.count()
        self._visits: dict[int, _Visit] = {}
        self._by_tunnel: dict[tuple[str, int], _Visit | None] = {}
        self._by_process: dict[str, _Visit | None] = {}
        place = Scratch(
            live.context.caller, outside_of=[disk.seed for disk in live.context.cluster.plan.disks if disk.seed]
        )
        undo.callback(place.remove)
        nodes, folder = list(live.context.cluster.plan.nodes), str(run_folder) if run_folder else None
        self.listing = Listing(str(place.path), str(live.context.caller.folder), time.time(), nodes, nodes[0], folder)
        self._listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        with self.listing.address() as address:
            self._listener.bind(address)
        self._listener.listen()
        self._listener.setblocking(False)
        self.listing.publish()
        undo.callback(self._hang_up)
        self._is_idle = False
        live.context.connection.handlers.append(self._on_message)
        live.on_tick.append(self._advance)
        self.trouble: LabError | None = None
        """Why the cluster went away while it was idle."""

    @property
    def is_busy(self) -> bool:
        return bool(self._visits)

    @contextlib.contextmanager
    def serving_idle(self, usual_node: str | None = None) -> Iterator[None]:
        """Serves from a thread of its own, for a cluster in which no job runs."""
        self._is_idle = True
        changes = {
            "scenario_digest": digest_of(self._live.context.scenario),
            "usual_node": usual_node or self.listing.nodes[0],
        }
        self.listing = dataclasses.replace(self.listing, **changes)  # type: ignore[arg-type]
        self.listing.publish()
        is_over = threading.Event()
        thread = threading.Thread(target=self._serve_until, args=(is_over,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            self._hang_up()
            thread.join()

    def _serve_until(self, is_over: threading.Event) -> None:
        try:
            while not is_over.is_set():
                self._advance()
                self._live.context.connection.pump(0.05)
        except LabError as error:
            self.trouble = error
            self._listener.close()
            self._hang_up()

    def _hang_up(self) -> None:
        for visit in list(self._visits.values()):
            visit.hang_up()

    def _advance(self) -> None:
        with contextlib.suppress(OSError):
            visit = _Visit(self._listener.accept()[0])
            visit.client.setblocking(True)
            self._visits[ticket := next(self._tickets)] = visit
            threading.Thread(target=self._listen_to, args=(ticket, visit), daemon=True).start()
        for visit in list(self._visits.values()):
            is_drained = visit.tunnel and (
                not visit.tunnel.is_open or time.monotonic() - visit.heard_at > _LAST_OUTPUT_S
            )
            if visit.exit and is_drained:
                visit.tell(ShellEnded(status=visit.exit.status or 0))
                visit.hang_up()

    def _listen_to(self, ticket: int, visit: _Visit) -> None:
        decoder = wire.Decoder()
        with contextlib.suppress(OSError, ValueError, TypeError):
            while received := visit.client.recv(1 << 16):
                for message in (build(KINDS, tag, fields) for tag, fields in decoder.feed(received)):
                    if isinstance(message, OpenShell):
                        self._start(ticket, message)
                        visit.opened.wait()
                    elif visit.tunnel:
                        _obey(visit.tunnel, message)
        if visit.tunnel:
            visit.tunnel.signal("SIGHUP")
            visit.tunnel.close()
        del self._visits[ticket]
        visit.client.close()

    def _start(self, ticket: int, wish: OpenShell) -> None:
        live, node = self._live, wish.node
        job = live.jobs[live.context.scenario.main_job]
        variables = live.context.node_environment(node) | job.launcher.layout.master
        if node in job.ranks:
            numbers = {"NODE_RANK": list(job.ranks).index(node), "NNODES": len(job.ranks)}
            variables |= {name: str(n) for name, n in (numbers | {"NPROC_PER_NODE": len(job.ranks[node])}).items()}
        variables = job_environment(job.job, variables, live.context.caller) | {
            "TERM": wish.term,
            "PS1": f"{node}:$PWD$ ",
        }
        # Here a debugger has a terminal already.
        variables.pop("PYTHONBREAKPOINT", None)
        argv, cwd = wish.argv or _SHELL, live.context.scenario.project
        request = OpenTerminal(job=_JOB, ticket=ticket, size=wish.size, argv=argv, env=variables, cwd=cwd)
        live.context.connection.tell(node, request)

    def _on_message(self, node: str, message: Message) -> bool:
        match message:
            case Spawned() if message.job == _JOB:
                self._by_process[message.process] = None
            case TerminalTunnel():
                visit = self._by_process[message.process] = self._visits[message.ticket]
                self._by_tunnel[node, message.tunnel] = visit
                visit.tunnel = Tunnel(self._live.context.connection, node, message)
                visit.opened.set()
            case TunnelData() if (node, message.tunnel) in self._by_tunnel:
                if owner := self._by_tunnel[node, message.tunnel]:
                    owner.tell(ShellData(payload=message.payload))
            case TunnelClosed() if (node, message.tunnel) in self._by_tunnel:
                if (owner := self._by_tunnel[node, message.tunnel]) and owner.tunnel:
                    owner.tunnel.is_open = False
            case Exited() if owner := self._by_process.get(message.process):
                owner.exit, owner.heard_at = message, time.monotonic()
            case TunnelOpened() if message.process in self._by_process:
                # A program in a shell has no debugger or Slurm to call.
                self._by_tunnel[node, message.tunnel] = None
                Tunnel(self._live.context.connection, node, message).close()
            case _:
                return self._is_idle or getattr(message, "process", None) in self._by_process
        return True


def _obey(tunnel: Tunnel, message: Message) -> None:
    if isinstance(message, Resize):
        tunnel.resize(*message.size)
    elif isinstance(message, ShellData) and message.payload:
        tunnel.send(message.payload)
    else:
        tunnel.end_input()

"""The lab's side of a job's `ssh` calls: it starts a session on the other node, and joins the two tunnels."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from distlab.cluster.tunnel import Tunnel
from distlab.execution.context import RunContext
from distlab.probe.slurm import frames
from distlab.protocol import ssh
from distlab.protocol.events import FaultFired, FaultHealed, LoggedIn
from distlab.protocol.launched_ranks import program_of
from distlab.protocol.node_paths import kit_command
from distlab.protocol.reports import SshSessionTunnel, SshTunnel
from distlab.protocol.requests import Spawn, Started, WriteText
from distlab.scenario.model.faults import Fault

# Linux gives a connection up after this long. A host that will never answer is given up on sooner.
_CONNECT_TIMEOUT_S, _HOPELESS_S = 127, 2
# What shells and launchers keep for themselves.
_NOT_THE_JOBS = re.compile(r"(_|PWD|OLDPWD|SHLVL|HOSTFILE)$|(DISTLAB|OMPI|OPAL|PRTE|PMIX?|HYDRA|PDSH|SLURM|SSH)_")
# These two start ssh by its full path unless they are told otherwise.
_WITH_THE_LABS_SSH = """#!/bin/sh
program=$(PATH=$(echo "$PATH" | sed "s|{folder}:||g") command -v "${{0##*/}}")
exec "${{program:?is not installed}}" -S {folder}/ssh "$@"
"""


def install_ssh(context: RunContext) -> None:
    client = shlex.join(kit_command(context.cluster.plan.system.python, ssh.CLIENT))
    programs = {"ssh": f'#!/bin/sh\nexec {client} "$@"\n'}
    programs |= dict.fromkeys(("scp", "sftp"), _WITH_THE_LABS_SSH.format(folder=ssh.PROGRAMS))
    for node in context.cluster.plan.nodes:
        for name, text in programs.items():
            context.connection.tell(node, WriteText(path=f"{ssh.PROGRAMS}/{name}", text=text))


@dataclass
class _Call:
    client: Tunnel
    request: SshTunnel
    node: str
    began: float
    is_answered: bool = False
    held: list[Callable[[], None]] = field(default_factory=list)
    """What is to happen at the other end, once no partition is in the way."""


class SshCalls:
    def __init__(self, job: str, context: RunContext, environment: Callable[[str], dict[str, str]]) -> None:
        """`environment` gives the variables of a session on a node."""
        self._job, self._context, self._environment = job, context, environment
        self._history = context.recorder.history
        self._calls: dict[int, _Call] = {}
        self._count = 0
        self.nodes: set[str] = set()
        """Those on which it has started a session."""

    def on_tunnel(self, tunnel: Tunnel) -> bool:
        if isinstance(opening := tunnel.opening, SshSessionTunnel):
            if call := self._calls.get(opening.ticket):
                self._join(call, tunnel)
            return call is not None
        if not isinstance(opening, SshTunnel):
            return False
        run = self._history.run
        owners = {
            address: node
            for each in (run.addresses, run.second_addresses, run.dead_addresses)
            for node, address in each.items()
        }
        if node := tunnel.node if opening.address.startswith(("127.", "::1")) else owners.get(opening.address):
            self._count += 1
            self._calls[self._count] = _Call(tunnel, opening, node, self._context.clock_s)
            self.advance()
        else:
            _refuse(tunnel, ssh.USE_REAL_SSH)
        return True

    def advance(self) -> None:
        for ticket, call in list(self._calls.items()):
            if not call.is_answered and call.client.is_open:
                self._connect(ticket, call)
            while call.held and not self._partitions(call):
                call.held.pop(0)()
            if not call.client.is_open and not call.held:
                del self._calls[ticket]

    def _connect(self, ticket: int, call: _Call) -> None:
        context, partitions = self._context, self._partitions(call)
        is_remote = call.node != call.client.node
        is_hidden = is_remote and (
            bool(context.effects.link_rules[call.node].get("nat"))
            or call.request.address in self._history.run.dead_addresses.values()
        )
        if call.node in context.down_nodes:
            call.is_answered = True
            _refuse(call.client, ssh.NO_ANSWER, "No route to host")
        elif context.is_up(call.node) and not partitions and not is_hidden:
            call.is_answered = True
            # A job that runs a daemon of its own gets the real ssh, also while that daemon is starting.
            if any(x.node == call.node and _is_sshd(x.argv) for x in self._history.roster.processes.values()):
                _refuse(call.client, ssh.USE_REAL_SSH)
            else:
                self._start_session(ticket, call)
        else:
            is_hopeless = is_hidden or any(each.heal_after is None for each in partitions)
            patience_s = min(call.request.timeout_s or _CONNECT_TIMEOUT_S, _CONNECT_TIMEOUT_S)
            if context.clock_s - call.began >= (min(patience_s, _HOPELESS_S) if is_hopeless else patience_s):
                call.is_answered = True
                _refuse(call.client, ssh.NO_ANSWER, "Connection timed out")

    def _partitions(self, call: _Call) -> list[Fault]:
        """Those that keep the two nodes apart just now."""
        active = {each.index for each in self._history.of(FaultFired)}
        active -= {each.index for each in self._history.of(FaultHealed)}
        faults, ends = self._context.scenario.faults, (call.client.node, call.node)
        return [faults[index] for index in active if _separates(faults[index].partition or [], *ends)]

    def _start_session(self, ticket: int, call: _Call) -> None:
        context, request, env = self._context, call.request, self._environment(call.node)
        left_behind = sorted(
            x for x in request.env.keys() - env.keys() if x.isidentifier() and not _NOT_THE_JOBS.match(x)
        )
        addresses = context.cluster.addresses
        env |= {"SSH_CONNECTION": f"{addresses[call.client.node]} {32768 + ticket} {addresses[call.node]} 22"}
        env |= {ssh.LEFT_BEHIND: " ".join(left_behind)}
        mode = "subsystem" if request.is_subsystem else "terminal" if request.hangs_up else "command"
        session = kit_command(context.cluster.plan.system.python, ssh.SESSION)
        argv = [*session, str(ticket), str(request.port), mode, request.command]

        def on_started(reply: Started) -> None:
            context.recorder.add(LoggedIn(process=reply.process, caller=request.process, left_behind=left_behind))

        self.nodes.add(call.node)
        spawn = Spawn(job=self._job, argv=argv, env=env, cwd="/", identity={"role": "launcher"})
        context.connection.tell(call.node, spawn, on_started)

    def _join(self, call: _Call, session: Tunnel) -> None:
        def pass_on(action: Callable[[], None]) -> None:
            if call.held or self._partitions(call):
                call.held.append(action)
            else:
                action()

        call.client.on_data = lambda data: pass_on(lambda: session.send(data))
        call.client.on_close = lambda: pass_on(session.close)
        session.on_data = lambda data: pass_on(lambda: call.client.send(data))
        session.on_close = lambda: pass_on(call.client.close)


def _refuse(client: Tunnel, label: str, why: str = "") -> None:
    client.send(frames.pack(label, why.encode()))
    client.close()


def _is_sshd(argv: list[str]) -> bool:
    return program_of(argv) in ("sshd", "dropbear")


def _separates(groups: list[list[str]], one: str, other: str) -> bool:
    """A lone group is cut off from all other nodes. Of several groups, each is cut off from the rest of them."""
    places = [next((at for at, group in enumerate(groups) if node in group), None) for node in (one, other)]
    return places[0] != places[1] and (len(groups) == 1 or None not in places)

"""The trigger `step`. Each process waits just after that optimizer step, until all ranks do and the lab has acted."""

from __future__ import annotations

from collections.abc import Callable

from distlab.cluster.tunnel import Tunnel
from distlab.execution.context import RunContext
from distlab.execution.present_ranks import present_ranks
from distlab.execution.save_gates import SaveGate
from distlab.history.roster import Process
from distlab.protocol.reports import Stepped, StepTunnel
from distlab.scenario.model.faults import Trigger


class StepGate:
    """One trigger's view of a job's ranks. It is asked anew each time, since ranks that wait may die and restart."""

    def __init__(self, job: str, step: int, rank: int | None) -> None:
        self.job, self.step, self.rank = job, step, rank
        self.is_open = False
        """From then on it holds nobody."""
        self.held: dict[Process, Tunnel] = {}
        self.behind: list[int] = []
        self.finished: list[int] = []
        """The ranks that ran their program to its end in fewer steps."""
        self.is_reached = self.has_waited_enough = False
        self.began_at = self.progressed_at = 0.0

    def open(self) -> None:
        self.is_open = True


class StepGates:
    def __init__(self, context: RunContext, ranks_to_come: Callable[[str], set[int]]) -> None:
        self._context, self._recorder, self._ranks_to_come = context, context.recorder, ranks_to_come
        self._gates: list[StepGate] = []
        self._save_gates: list[SaveGate] = []
        self._tunnels: list[Tunnel] = []
        self._recorder.on_tunnel.append(self._on_tunnel)
        self._recorder.on_stepped.append(self._on_stepped)

    def add(self, job: str, step: int, rank: int | None) -> StepGate:
        self._gates.append(StepGate(job, step, rank))
        return self._gates[-1]

    def add_for_saves(self, job: str, trigger: Trigger) -> SaveGate:
        self._save_gates.append(SaveGate(len(self._save_gates), job, trigger, self._context))
        return self._save_gates[-1]

    def restart_clock(self) -> None:
        """A rank that a fault or a debugger holds up is not late."""
        for gate in self._gates:
            gate.progressed_at = self._recorder.now()

    def _on_tunnel(self, tunnel: Tunnel) -> bool:
        if not isinstance(tunnel.opening, StepTunnel):
            return False
        process = self._recorder.history.roster.processes[tunnel.opening.process]
        for gate in self._gates:
            if (gate.job, gate.step) == (process.job, tunnel.opening.step):
                gate.began_at = gate.began_at if gate.held else self._recorder.now()
                gate.held[process] = tunnel
        self._tunnels.append(tunnel)
        self._on_stepped(Stepped(process=process.id, step=tunnel.opening.step))
        return True

    def _on_stepped(self, report: Stepped) -> None:
        job = self._recorder.history.roster.processes[report.process].job
        for gate in self._gates:
            if gate.job == job and report.step <= gate.step:
                gate.progressed_at = self._recorder.now()

    def advance(self) -> None:
        for save_gate in self._save_gates:
            save_gate.advance(self._ranks_to_come(save_gate.job))
        for gate in self._gates:
            gate.held = {process: each for process, each in gate.held.items() if each.is_open and not gate.is_open}
            self._look(gate)
        wanted = [tunnel for gate in self._gates for tunnel in gate.held.values()]
        for tunnel in self._tunnels:
            if tunnel.is_open and tunnel not in wanted:
                # A child that was forked meanwhile would keep the process from seeing the tunnel close.
                tunnel.send(b".")
                tunnel.close()
        self._tunnels = [tunnel for tunnel in self._tunnels if tunnel in wanted]

    def _look(self, gate: StepGate) -> None:
        gate.is_reached = gate.has_waited_enough = False
        if not gate.held:
            return
        ranks = present_ranks(self._recorder.history, gate.job, self._ranks_to_come(gate.job))
        if gate.rank is not None:
            ranks = {gate.rank: ranks.get(gate.rank)}
        arrived = {ancestor for process in gate.held for ancestor in process.lineage()}
        others = {rank: process for rank, process in sorted(ranks.items()) if process not in arrived}
        excused = (rank for rank, process in others.items() if process and process.exit and process.exit.status == 0)
        gate.finished = list(excused) if gate.rank is None else []
        gate.behind = [rank for rank in others if rank not in gate.finished]
        gate.is_reached = not gate.behind
        gate.has_waited_enough = (
            bool(gate.behind) and self._recorder.now() - gate.progressed_at > self._context.patience_s
        )

"""Fires each fault at its moment, and heals it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from distlab.execution.triggers import TriggerWatch
from distlab.history.roster import Process
from distlab.protocol.events import FaultFired, FaultHealed
from distlab.scenario.model.faults import Fault, Target

if TYPE_CHECKING:
    from distlab.execution.job_run import JobRun
    from distlab.execution.live_run import LiveRun
    from distlab.launchers.base import Start


class _Pending:
    def __init__(self, index: int, fault: Fault, live: LiveRun) -> None:
        self.index = index
        self.fault = fault
        target = fault.kill or fault.pause
        self.job = (target and target.job) or live.scenario.main_job
        self.trigger = TriggerWatch(fault.when, self.job, live.recorder)
        self.is_active = False
        self.has_fired = False
        self.heals_at: float | None = None
        self.down_node: str | None = None
        self.signalled: dict[str, dict[str, Any]] = {}
        self.killed_starts: list[tuple[JobRun, Start]] = []
        """What the lab had started and the fault killed, to be started again when it heals."""


class Faults:
    def __init__(self, live: LiveRun) -> None:
        self._live = live
        self._faults = [_Pending(index, fault, live) for index, fault in enumerate(live.scenario.faults)]
        self._update_links()

    @property
    def is_healing(self) -> bool:
        return any(each.is_active and each.heals_at is not None for each in self._faults)

    def is_down(self, node: str) -> bool:
        return any(each.is_active and each.down_node == node for each in self._faults)

    def will_revive(self, job: JobRun) -> bool:
        """Whether ranks of the job's are dead only for now."""
        waiting = [each for each in self._faults if each.is_active and each.heals_at is not None]
        starts = [start for each in waiting for run, start in each.killed_starts if run is job]
        others_live = any(start.process and not start.process.exit for start in job.starts)
        return any(start.identity["role"] != "launcher" or not others_live for start in starts)

    def advance(self) -> None:
        is_running = any(job.state == "running" and not job.job.background for job in self._live.jobs.values())
        for each in self._faults:
            if not each.has_fired and is_running and each.trigger.has_fired():
                self._fire(each)
            if each.is_active and each.heals_at is not None and self._live.recorder.now() >= each.heals_at:
                self._heal(each)

    def heal_disks(self) -> None:
        for each in self._faults:
            if each.is_active and each.fault.disk_full:
                self._fill_disk(each.fault, False)

    def _fire(self, pending: _Pending) -> None:
        fault, live = pending.fault, self._live
        restart = fault.restart and Target(node=live.effects.node_or_last(fault.restart.node))
        event = FaultFired(index=pending.index, kind=fault.kind, target="", effect="")
        if target := fault.kill or fault.pause or restart:
            if not self._signal_target(pending, target, event):
                return
        elif fault.disk_full:
            event.target, event.effect = self._fill_disk(fault, True), "writes fail with ENOSPC"
        else:
            event.target, event.effect = (
                ", ".join(live.effects.linked_nodes(fault)),
                _describe_link(fault),
            )
        pending.has_fired = pending.is_active = True
        heal_after = 0 if restart and fault.heal_after is None else fault.heal_after
        pending.heals_at = None if heal_after is None else live.recorder.now() + heal_after
        self._update_links()
        if not target:
            live.recorder.add(event)

    def _signal_target(self, pending: _Pending, target: Target, event: FaultFired) -> bool:
        """False if there is no such process yet, in which case the fault waits for it."""
        live, history = self._live, self._live.recorder.history
        alive = [each for each in history.roster.processes.values() if not each.exit]
        if target.node:
            pending.signalled = {target.node: {"job": target.job}}
            victims = [each for each in alive if each.node == target.node and target.job in (None, each.job)]
        else:
            victims = self._choose_rank(pending, target, alive)
        if not victims:
            return False
        is_deadly = pending.fault.pause is None
        event.target = target.node or f"rank {target.rank} ({victims[0].node})"
        event.effect = f"{'killed' if is_deadly else 'paused'} {len(victims)} process{'es' * (len(victims) > 1)}"
        event.processes = [each.id for each in victims]
        # It is recorded first, so that it comes before whatever it causes.
        live.recorder.add(event)
        self._signal(pending, "SIGKILL" if is_deadly else "SIGSTOP")
        if is_deadly:
            starts = [(job, start) for job in live.jobs.values() for start in job.starts]
            pending.killed_starts = [(job, start) for job, start in starts if start.process in victims]
            if target.node and target.job is None:
                pending.down_node = target.node
                live.connection.tell(target.node, "clear_memory")
        return True

    def _choose_rank(self, pending: _Pending, target: Target, alive: list[Process]) -> list[Process]:
        roster = self._live.recorder.history.roster
        ranks = [
            each for each in roster.principals(pending.job) if not each.exit and roster.actor(each.id).role == "rank"
        ]
        chosen = [each for each in ranks if roster.actor(each.id).rank == target.rank]
        planned = self._live.jobs[pending.job].ranks
        # A script that starts its own ranks stands for one only where it is alone on its node.
        roots = [each for each in chosen if each.role != "starter" or each.joining] or [
            each for each in chosen if len(planned[each.node]) == 1
        ]
        spared = [each for each in ranks if each not in chosen and any(root in each.lineage() for root in roots)]
        pending.signalled = {
            root.node: {"roots": [each.id for each in roots], "spare": [each.id for each in spared]} for root in roots
        }
        lines = [each.lineage() for each in alive]
        return [line[0] for line in lines if any(r in line for r in roots) and not any(s in line for s in spared)]

    def _signal(self, pending: _Pending, name: str) -> None:
        self._live.connection.ask_each(
            "signal", {node: {"signal": name, **who} for node, who in pending.signalled.items()}
        )

    def _heal(self, pending: _Pending) -> None:
        fault = pending.fault
        pending.is_active = False
        effect = "the link is whole again"
        if fault.pause:
            self._signal(pending, "SIGCONT")
            effect = "its processes run again"
        elif fault.kill or fault.restart:
            for job, start in pending.killed_starts:
                if job.state == "running":
                    job.start(start)
            effect = "what the lab had started there starts again"
        elif fault.disk_full:
            self._fill_disk(fault, False)
            effect = "writes succeed again"
        self._update_links()
        self._live.recorder.add(FaultHealed(index=pending.index, kind=fault.kind, effect=effect))

    def _fill_disk(self, fault: Fault, is_full: bool) -> str:
        node = self._live.effects.node_or_last(fault.disk_full.node if fault.disk_full else None)
        self._live.connection.ask(node, "fill_disk", full=is_full)
        return node

    def _update_links(self) -> None:
        """Works every link's rules out afresh, so that faults which overlap heal without undoing each other."""
        effects, addresses = self._live.effects, self._live.cluster.addresses
        rules = {node: dict(effects.link_rules[node]) for node in effects.wiring.relayed}
        for fault in (each.fault for each in self._faults if each.is_active):
            for node in effects.linked_nodes(fault):
                if groups := fault.partition:
                    own = next(group for group in groups if node in group)
                    others = [each for group in groups for each in group] if len(groups) > 1 else addresses
                    cut = [addresses[other] for other in others if other not in own]
                    rules[node]["cut"] = rules[node].get("cut", []) + cut
                elif fault.loss:
                    rules[node]["loss"] = fault.loss.percent
                elif fault.delay:
                    rules[node]["delay_ms"] = rules[node].get("delay_ms", 0) + fault.delay.ms
                elif fault.bandwidth:
                    rules[node]["mbit"] = fault.bandwidth.mbit
        self._live.connection.ask_each("link", {node: {"rules": own} for node, own in rules.items()})


def _describe_link(fault: Fault) -> str:
    if fault.loss:
        return f"{fault.loss.percent:g}% of packets are lost"
    if fault.delay:
        return f"packets arrive {fault.delay.ms:g} ms late"
    if fault.bandwidth:
        return f"the link carries {fault.bandwidth.mbit:g} Mbit/s"
    groups = [", ".join(group) for group in fault.partition or []]
    return f"no packet passes between {' and '.join(groups if len(groups) > 1 else [*groups, 'the others'])}"

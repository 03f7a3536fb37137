"""Fires each fault at its moment, and heals it."""

from __future__ import annotations

from distlab.base.words import name_ranks
from distlab.execution.context import RunContext
from distlab.execution.job_run import JobRun
from distlab.execution.preemption import Preemption
from distlab.execution.step_gates import StepGates
from distlab.execution.triggers import TriggerWatch
from distlab.history.roster import Process
from distlab.launchers.base import Start
from distlab.protocol.addresses import ipv6_for
from distlab.protocol.events import FaultFired, FaultHealed, FaultMissed
from distlab.protocol.requests import ClearMemory, FillDisk, SetLink, Signal
from distlab.scenario.model.faults import Fault, Target


class _Pending:
    def __init__(self, index: int, fault: Fault, context: RunContext, jobs: dict[str, JobRun]) -> None:
        self.index = index
        self.fault = fault
        target = fault.kill or fault.pause or fault.preempt
        self.job = (target and target.job) or context.scenario.main_job
        self.trigger: TriggerWatch | None = None
        """A preemption has none until the job's earlier ones are over."""
        self.preemption = fault.preempt and Preemption(index, fault.preempt, jobs[self.job], context)
        self.is_active = False
        self.has_fired = False
        self.heals_at: float | None = None
        self.down_node: str | None = None
        self.signalled: dict[str, Signal] = {}
        self.killed_starts: list[tuple[JobRun, Start]] = []
        """What the lab had started and the fault killed, to be started again when it heals."""


class Faults:
    def __init__(self, context: RunContext, jobs: dict[str, JobRun], gates: StepGates) -> None:
        self._context = context
        self._jobs, self._gates = jobs, gates
        self._faults = [_Pending(index, fault, context, jobs) for index, fault in enumerate(context.scenario.faults)]
        self._watch_triggers()
        self._update_links()

    @property
    def is_healing(self) -> bool:
        return any(each.is_active and each.heals_at is not None for each in self._faults)

    def _watch_triggers(self) -> None:
        awaiting: set[str] = set()
        for each in self._faults:
            if each.trigger is None and not (each.preemption and each.job in awaiting):
                recorder = self._context.recorder
                each.trigger = TriggerWatch(each.fault.when, each.job, recorder, self._gates, hears_any_job=True)
            if each.preemption and not each.preemption.is_over:
                awaiting.add(each.job)

    def advance(self) -> None:
        is_running = any(job.state in ("running", "warned") and not job.job.background for job in self._jobs.values())
        for each in self._faults:
            if (trigger := each.trigger) is None:
                continue
            if not each.has_fired and is_running and trigger.has_fired():
                self._fire(each)
            if (gate := trigger.gate or trigger.save_gate) and gate.is_reached:
                self._let_go(each, trigger, [])
            elif trigger.gate and trigger.gate.has_waited_enough:
                self._let_go(each, trigger, trigger.gate.behind)
            if each.preemption:
                each.preemption.advance()
            if each.is_active and each.heals_at is not None and self._context.recorder.now() >= each.heals_at:
                self._heal(each)
        self._watch_triggers()

    def _let_go(self, pending: _Pending, trigger: TriggerWatch, behind: list[int]) -> None:
        """A step or a save comes once, so a fault that missed it never fires."""
        trigger.let_go()
        if not pending.has_fired:
            why = "its target was not running"
            if behind:
                why = (
                    f"{name_ranks(behind)} did not get there while the others waited. If that is only slowness, "
                    "raise --hang-after; or else give the trigger a `rank` that takes steps"
                )
            self._context.recorder.add(FaultMissed(index=pending.index, why=why))

    def heal_disks(self) -> None:
        for each in self._faults:
            if each.is_active and each.fault.disk_full:
                self._fill_disk(each.fault, False)

    def _fire(self, pending: _Pending) -> None:
        fault, context = pending.fault, self._context
        if pending.preemption:
            pending.has_fired = pending.preemption.begin()
            return
        restart = fault.restart and Target(node=context.effects.node_or_last(fault.restart.node))
        event = FaultFired(index=pending.index, kind=fault.kind, target="", effect="")
        if target := fault.kill or fault.pause or restart:
            if not self._signal_target(pending, target, event):
                return
        elif fault.disk_full:
            event.target, event.effect = self._fill_disk(fault, True), "writes fail with ENOSPC"
        else:
            event.target, event.effect = (
                ", ".join(context.effects.linked_nodes(fault)),
                _describe_link(fault),
            )
        pending.has_fired = pending.is_active = True
        heal_after = 0 if restart and fault.heal_after is None else fault.heal_after
        pending.heals_at = None if heal_after is None else context.recorder.now() + heal_after
        for job, start in pending.killed_starts if heal_after is not None else ():
            job.to_revive.append(start)
        self._update_links()
        if not target:
            context.recorder.add(event)

    def _signal_target(self, pending: _Pending, target: Target, event: FaultFired) -> bool:
        """False if there is no such process yet, in which case the fault waits for it."""
        context, history = self._context, self._context.recorder.history
        alive = [each for each in history.roster.processes.values() if not each.exit]
        if target.node:
            pending.signalled = {target.node: Signal(signal="", job=target.job)}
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
        context.recorder.add(event)
        self._signal(pending, "SIGKILL" if is_deadly else "SIGSTOP")
        if is_deadly:
            starts = [(job, start) for job in self._jobs.values() for start in job.starts]
            pending.killed_starts = [(job, start) for job, start in starts if start.process in victims]
            if target.node and target.job is None:
                pending.down_node = target.node
                context.down_nodes.append(target.node)
                context.connection.tell(target.node, ClearMemory())
        return True

    def _choose_rank(self, pending: _Pending, target: Target, alive: list[Process]) -> list[Process]:
        roster = self._context.recorder.history.roster
        ranks = [
            each for each in roster.principals(pending.job) if not each.exit and roster.actor(each.id).role == "rank"
        ]
        chosen = [each for each in ranks if roster.actor(each.id).rank == target.rank]
        planned = self._jobs[pending.job].ranks
        # A script that starts its own ranks stands for one only where it is alone on its node.
        roots = [each for each in chosen if each.role != "starter" or each.joining] or [
            each for each in chosen if len(planned[each.node]) == 1
        ]
        spared = [each for each in ranks if each not in chosen and any(root in each.lineage() for root in roots)]
        pending.signalled = {
            root.node: Signal(signal="", roots=[each.id for each in roots], spare=[each.id for each in spared])
            for root in roots
        }
        lines = [each.lineage() for each in alive]
        return [line[0] for line in lines if any(r in line for r in roots) and not any(s in line for s in spared)]

    def _signal(self, pending: _Pending, name: str) -> None:
        for request in pending.signalled.values():
            request.signal = name
        self._context.connection.ask_each(pending.signalled)

    def _heal(self, pending: _Pending) -> None:
        fault = pending.fault
        pending.is_active = False
        effect = "the link is whole again"
        if fault.pause:
            self._signal(pending, "SIGCONT")
            effect = "its processes run again"
        elif fault.kill or fault.restart:
            if pending.down_node:
                self._context.down_nodes.remove(pending.down_node)
            for job, start in pending.killed_starts:
                job.to_revive = [each for each in job.to_revive if each is not start]
                if job.state == "running" and any(start is each for each in job.starts):
                    job.start(start)
            effect = "what the lab had started there starts again"
        elif fault.disk_full:
            self._fill_disk(fault, False)
            effect = "writes succeed again"
        self._update_links()
        self._context.recorder.add(FaultHealed(index=pending.index, kind=fault.kind, effect=effect))

    def _fill_disk(self, fault: Fault, is_full: bool) -> str:
        node = self._context.effects.node_or_last(fault.disk_full.node if fault.disk_full else None)
        self._context.connection.ask(node, FillDisk(is_full=is_full))
        return node

    def _update_links(self) -> None:
        """Works every link's rules out afresh, so that faults which overlap heal without undoing each other."""
        effects, addresses = self._context.effects, self._context.cluster.addresses
        rules = {node: effects.link_rules[node].copy() for node in effects.wiring.relayed}
        for fault in (each.fault for each in self._faults if each.is_active):
            for node in effects.linked_nodes(fault):
                if groups := fault.partition:
                    own = next(group for group in groups if node in group)
                    others = [each for group in groups for each in group] if len(groups) > 1 else addresses
                    cut = [addresses[other] for other in others if other not in own]
                    cut += [ipv6_for(address) for address in cut if ":" not in address]
                    rules[node]["cut"] = rules[node].get("cut", []) + cut
                elif fault.loss:
                    rules[node]["loss"], rules[node]["seed"] = fault.loss.percent, f"{effects.seed} {node}"
                elif fault.delay:
                    rules[node]["delay_ms"] = rules[node].get("delay_ms", 0) + fault.delay.ms
                elif fault.bandwidth:
                    rules[node]["mbit"] = fault.bandwidth.mbit
        self._context.connection.ask_each({node: SetLink(rules=own) for node, own in rules.items()})


def _describe_link(fault: Fault) -> str:
    if fault.loss:
        return f"{fault.loss.percent:g}% of packets are lost"
    if fault.delay:
        return f"packets arrive {fault.delay.ms:g} ms late"
    if fault.bandwidth:
        return f"the link carries {fault.bandwidth.mbit:g} Mbit/s"
    groups = [", ".join(group) for group in fault.partition or []]
    return f"no packet passes between {' and '.join(groups if len(groups) > 1 else [*groups, 'the others'])}"

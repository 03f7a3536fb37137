"""One job, from its start to the lab's decision that it is over."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Literal

from distlab.cluster.environment import job_environment
from distlab.cluster.tunnel import Tunnel
from distlab.execution.context import RunContext
from distlab.execution.ssh import SshCalls, install_ssh
from distlab.execution.step_gates import StepGates
from distlab.execution.stranded import has_stranded_ranks
from distlab.execution.until.stop import UntilStop
from distlab.history.failed_processes import failed_processes
from distlab.history.roster import Process
from distlab.launchers.base import Layout, Start, Wait, make_launcher
from distlab.protocol import ssh
from distlab.protocol.codes import Ending
from distlab.protocol.events import (
    Event,
    Exited,
    JobEnded,
    JobReady,
    JobStarted,
    Joining,
    Listened,
    Remark,
    StillListening,
)
from distlab.protocol.requests import FindListeners, Listener, LookAtJob, Signal, Spawn, TakeSnapshots
from distlab.scenario.model.faults import Preempt
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.preempted import after_preemption, each_start, preemptions_of
from distlab.scenario.variants import ONE_RANK_ONLY

# After a failure the other ranks get this long to show how it affects them. If only its victims have
# failed so far, the culprit gets longer to finish cleaning up and say what happened.
_GRACE_S, _GRACE_FOR_CULPRIT_S = 2.0, 15.0
_PORT_LEAK_S = 5.0
_SERVER_SHUTDOWN_S = 5.0


class JobRun:
    def __init__(self, name: str, context: RunContext, gates: StepGates) -> None:
        self.name = name
        self.job = job = context.scenario.jobs[name]
        self._context, self._gates = context, gates
        self._scenario = context.scenario
        """With the job as it is since its last preemption."""
        self._restarts = 0
        self._recorder = recorder = context.recorder
        self.state: Literal["waiting", "running", "warned", "ending", "over"] = "waiting"
        """It is warned during a preemption's grace, and ending while its processes are stopped."""
        self.how: Ending | None = None
        self.is_ready = False
        self._wants_more_ranks = False
        self.starts: list[Start] = []
        self.to_revive: list[Start] = []
        """Those that a fault has killed, and will start again when it heals."""
        self._deferred: list[Start] = []
        self._plan: Iterator[Start | Wait] | None = None
        self._wait: Wait | None = None
        self._failing_since: float | None = None
        self._ended_at = self._kill_at = self._looked_at = 0.0
        self._ready_pattern = re.compile(job.ready.output) if job.ready and job.ready.output else None
        self.ranks = context.effects.place_ranks(context.scenario.ranks_by_node(name))
        self.until = self._watch_until()
        self.launcher = make_launcher(self._layout(self._scenario))
        for later in each_start(self._scenario, name)[1:]:
            # What a launcher refuses, such as a batch script that is not there, is said before anything starts.
            make_launcher(self._layout(later))
        install_ssh(context)
        self._ssh = SshCalls(name, context, self._session_environment)
        recorder.on_event.append(self._on_event)
        recorder.on_output.append(self._on_output)
        recorder.on_bytes.append(self._on_bytes)
        recorder.on_partial_line.append(self._look_for_ready_line)
        recorder.on_tunnel.append(self._on_tunnel)

    @property
    def awaits_preemption(self) -> bool:
        """This attempt is to be preempted at a step, and so its `until` is left for the next one."""
        coming = preemptions_of(self._scenario, self.name)[self._restarts :]
        return bool(coming and coming[0].when.step)

    def _watch_until(self) -> UntilStop | None:
        until = None if self.awaits_preemption else self._scenario.until_of(self.name)
        return UntilStop(until, self.name, list(self.ranks), self._context, self._gates) if until else None

    def _layout(self, scenario: Scenario) -> Layout:
        context, addresses = self._context, self._context.cluster.addresses
        return Layout(
            name=self.name,
            scenario=scenario,
            ranks=context.effects.place_ranks(scenario.ranks_by_node(self.name)),
            addresses=addresses,
            hosts={node: node for node in addresses} if context.cluster.blueprint.wiring.resolves_peers else addresses,
            gpus=context.gpus.counts,
            python=context.cluster.plan.system.python,
            is_warm=context.is_warm,
            history=context.recorder.history,
            connection=context.connection,
            start=self.start,
            environment=lambda node: self._environment(node, {}),
            record=self._recorder.add,
            restarts=self._restarts,
        )

    def begin(self) -> None:
        self.state = "running"
        self._recorder.add(JobStarted(job=self.name, ranks=self.ranks))
        self._plan = self.launcher.launch()
        if self.job.background and self.job.ready is None:
            self._become_ready()

    def plan_restart(self, preempt: Preempt) -> None:
        """Forgets a preempted attempt, all of whose processes have ended."""
        self._scenario = after_preemption(self._scenario, self.name, preempt)
        self._restarts += 1
        self.job = self._scenario.jobs[self.name]
        self.ranks = self._context.effects.place_ranks(self._scenario.ranks_by_node(self.name))
        self.starts, self.to_revive, self._deferred = [], [], []
        self._wait = self._failing_since = None
        if self.until:
            self.until.let_go()

    def restart(self) -> None:
        self.state = "running"
        self.until = self._watch_until()
        self.launcher = make_launcher(self._layout(self._scenario))
        self._plan = self.launcher.launch()

    def preemptible(self, preempt: Preempt) -> list[Start] | None:
        """None if the whole job starts again, as it must to get another command or other nodes."""
        is_changed = after_preemption(self._scenario, self.name, preempt).jobs[self.name] != self.job
        return None if is_changed else self.launcher.preemptible()

    def go_on_without(self, preempted: list[Start]) -> None:
        """After a preemption of a part of the job, which the launcher has requeued."""
        self._restarts += 1
        gone = set(map(id, preempted))
        self.starts = [each for each in self.starts if id(each) not in gone]
        self._deferred = [each for each in self._deferred if id(each) not in gone]
        if self.until:
            self.until.let_go()
        self.state, self._failing_since, self.until = "running", None, self._watch_until()

    def start(self, start: Start) -> None:
        start.process = None
        if not any(start is each for each in self.starts):
            self.starts.append(start)
        self._deferred.append(start)

    @property
    def has_starts_to_come(self) -> bool:
        return bool(self._deferred)

    @property
    def is_spawning(self) -> bool:
        return self.state == "running" and sum(each.process is None for each in self.starts) > len(self._deferred)

    def _environment(self, node: str, launchers: dict[str, str]) -> dict[str, str]:
        return job_environment(self.job, self._node_environment(node) | launchers, self._context.caller)

    def _node_environment(self, node: str) -> dict[str, str]:
        variables = self._context.node_environment(node, self.launcher.probes) | self.launcher.node_variables()
        return variables | {"PATH": f"{ssh.PROGRAMS}:{variables['PATH']}"}

    def _session_environment(self, node: str) -> dict[str, str]:
        forwarded = self.launcher.forwarded_variables()
        variables = self._node_environment(node) if forwarded is None else self._environment(node, forwarded)
        return variables | ({ssh.FIRST_RANK: str(self.ranks[node][0])} if node in self.ranks else {})

    @property
    def _nodes(self) -> list[str]:
        """Those on which it may have processes."""
        return list(dict.fromkeys([*self.ranks, *sorted(self._ssh.nodes)]))

    def _spawn(self, start: Start) -> None:
        context, processes = self._context, self._recorder.history.roster.processes
        request = Spawn(
            job=self.name,
            argv=start.argv,
            env=start.env if start.is_whole_env else self._environment(start.node, start.env),
            cwd=start.cwd or context.scenario.project,
            identity=start.identity,
            expands_variables=start.is_command and not start.is_whole_env,
            is_warm=context.is_warm and start.may_be_warm,
        )
        context.connection.tell(start.node, request, lambda reply: setattr(start, "process", processes[reply.process]))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Listened) and self.job.ready and event.port == self.job.ready.port:
            if self._recorder.history.roster.processes[event.process].job == self.name:
                self._become_ready()
        elif isinstance(event, Joining) and event.world > 1 and ONE_RANK_ONLY in self.job.env:
            self._wants_more_ranks |= self._recorder.history.roster.processes[event.process].job == self.name
        elif isinstance(event, Exited):
            self._looked_at = -math.inf

    def _on_output(self, process: Process, lines: list[str]) -> None:
        if process.job == self.name:
            self.launcher.on_output(process, lines)
            self._look_for_ready_line(process, lines)

    def _on_bytes(self, process: Process, data: bytes, is_error: bool) -> None:
        if process.job == self.name:
            self.launcher.on_bytes(process, data, is_error)

    def _look_for_ready_line(self, process: Process, lines: list[str]) -> None:
        pattern = self._ready_pattern
        if pattern and process.job == self.name and not self.is_ready:
            if match := next(filter(None, map(pattern.search, lines)), None):
                self._context.shared_variables.update({k: v for k, v in match.groupdict().items() if v is not None})
                self._become_ready()

    def _on_tunnel(self, tunnel: Tunnel) -> bool:
        process = self._recorder.history.roster.processes[tunnel.opening.process]
        return process.job == self.name and (self._ssh.on_tunnel(tunnel) or self.launcher.on_tunnel(tunnel))

    def _become_ready(self) -> None:
        if not self.is_ready:
            self.is_ready = True
            self._recorder.add(JobReady(job=self.name))

    def advance(self) -> None:
        if self.state in ("running", "warned"):
            self._launch()
            self.launcher.on_tick()
            self._ssh.advance()
        if self.state == "running":
            if self._wants_more_ranks:
                self.end("failed")
            elif self.until and self.until.is_due(self.ranks_to_come):
                self.end("until")
            elif self._recorder.now() - self._looked_at > 0.05:
                self._looked_at = self._recorder.now()
                self._look_at_ranks()
        if self.state == "ending":
            self._wind_down()
        if self.state in ("warned", "over") and self.until:
            self.until.let_go()

    def ranks_to_come(self) -> set[int]:
        starts = [start for start in self.starts if start.process is None] + self.to_revive
        return {rank for start in starts if (rank := start.identity.get("rank")) is not None}

    def _launch(self) -> None:
        while self._plan is not None and (self._wait is None or self._wait.is_over()):
            order = next(self._plan, None)
            self._wait = order if isinstance(order, Wait) else None
            if order is None:
                self._plan = None
            elif isinstance(order, Start):
                self.start(order)
            else:
                self._recorder.progress.stage(f"{self.name}: waiting for {order.what}")
        due = [start for start in self._deferred if self._context.is_up(start.node)]
        self._deferred = [start for start in self._deferred if not self._context.is_up(start.node)]
        for start in due:
            self._spawn(start)

    def _look_at_ranks(self) -> None:
        history, now = self._recorder.history, self._recorder.now()
        is_failing = self.launcher.is_failing(self.starts) or has_stranded_ranks(history, self.name, now)
        if not self.is_ready and self.job.ready and self.job.ready.port and not history.run.watched:
            self._look_for_ready_port()
        if self._plan is None and self.launcher.is_finished(self.starts) and not self._will_revive():
            self.end("failed" if is_failing and not self.launcher.has_succeeded() else "finished")
        elif is_failing and not self._context.is_paused:
            self._failing_since = self._failing_since or now
            has_cause = any(
                each.cause != "lost-peer" for each in failed_processes(history, self.name, causes_only=True)
            )
            grace_s = (
                _GRACE_S if has_cause else min(_GRACE_FOR_CULPRIT_S, max(_GRACE_S, self._context.scenario.hang_after))
            )
            if now - self._failing_since > grace_s or (has_cause and self._all_ranks_ended()):
                self.end("failed")

    def _will_revive(self) -> bool:
        others_live = any(start.process and not start.process.exit for start in self.starts)
        return any(start.identity["role"] != "launcher" or not others_live for start in self.to_revive)

    def _all_ranks_ended(self) -> bool:
        ranks = self._recorder.history.ranks_of(self.name)
        return len(ranks) >= sum(map(len, self.ranks.values())) and all(rank.exit for rank in ranks)

    def _look_for_ready_port(self) -> None:
        if any(self.job.ready and each["port"] == self.job.ready.port for each in self._listeners()):
            self._become_ready()

    def _listeners(self) -> list[Listener]:
        replies = self._context.connection.ask_all(self._nodes, FindListeners(job=self.name))
        return [each for reply in replies.values() for each in reply.listeners]

    def _leaks(self) -> list[Listener]:
        processes = self._recorder.history.roster.processes
        return [each for each in self._listeners() if not self.launcher.may_linger(processes[each["process"]])]

    def _has_a_busy_leftover(self) -> bool:
        """After a short job, a server that a rank has started may still be loading, and listen only later."""
        roster = self._recorder.history.roster
        left = {
            each.id
            for each in roster.processes.values()
            if not each.exit and roster.actor(each.id).job == self.name and not self.launcher.may_linger(each)
        }
        replies = self._context.connection.ask_all(self._nodes, LookAtJob(job=self.name)) if left else {}
        activities = (each for reply in replies.values() for each in reply.processes)
        return any(each["process"] in left and not each["is_blocked"] for each in activities)

    def end(self, how: Ending) -> None:
        was_running = self.state == "running"
        self.state, self.how = "ending" if was_running else "over", how
        ending = JobEnded(job=self.name, how=how)
        if was_running and ending.has_failed:
            self._context.connection.ask_all(self._nodes, TakeSnapshots(job=self.name))
        if self.until and how == "until":
            self.until.record()
        self._recorder.add(ending)
        if self._wait and how == "timeout":
            self._recorder.add(Remark(kind="launcher", message=f"still waiting for {self._wait.what}", job=self.name))
        self._kill_at = self._ended_at = self._recorder.now()
        if was_running and how == "stopped":
            self._signal("SIGTERM")
            self._kill_at += _SERVER_SHUTDOWN_S

    def _signal(self, name: str, roots: list[str] | None = None) -> bool:
        """Whether any process was left to get it."""
        replies = self._context.connection.ask_all(self._nodes, Signal(job=self.name, roots=roots, signal=name))
        return any(reply.processes for reply in replies.values())

    def _wind_down(self) -> None:
        now = self._recorder.now()
        if self.how == "finished":
            # In this order, a server that gets ready between the two looks is seen by one of them.
            is_busy, listeners = self._has_a_busy_leftover(), self._leaks()
            if (is_busy or listeners) and now - self._ended_at < _PORT_LEAK_S:
                self._context.connection.pump(0.1 if listeners else 0.01)
                return
            for listener in listeners:
                self._recorder.add(StillListening(**listener))
        if now < self._kill_at and any(start.process and not start.process.exit for start in self.starts):
            return
        self.kill_all()
        self.state = "over"

    def kill_all(self, roots: list[str] | None = None) -> None:
        """With `roots`, only those processes and their descendants."""
        while self._signal("SIGKILL", roots):
            self._context.connection.pump(0.01)

"""A run in progress: it starts the jobs in their order, fires the faults, and keeps the time limits."""

from __future__ import annotations

import time
from collections.abc import Callable

from distlab.cluster.cluster import LiveCluster
from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.disks import inner_folders
from distlab.cluster.environment import base_environment
from distlab.cluster.gpus import Gpus
from distlab.execution.collecting import checked_paths
from distlab.execution.faults import Faults
from distlab.execution.job_run import JobRun
from distlab.execution.recorder import Recorder
from distlab.execution.stalls import StallWatch
from distlab.scenario.model.scenario import Scenario

_TICK_S = 0.05


class LiveRun:
    def __init__(
        self, scenario: Scenario, cluster: LiveCluster, effects: ConditionEffects, gpus: Gpus, recorder: Recorder
    ) -> None:
        self.scenario = scenario
        self.cluster = cluster
        self.connection = cluster.connection
        self.effects = effects
        self.gpus = gpus
        self.recorder = recorder
        self.is_warm = cluster.plan.templates is not None
        self.shared_variables: dict[str, str] = {}
        """The named groups of `ready` patterns."""
        self.is_paused = False
        """While someone is in a debugger, no limit runs out."""
        self.on_tick: list[Callable[[], None]] = []
        self._base_environment = base_environment(cluster.plan.system, cluster.blueprint.home)
        self._stalls = StallWatch(recorder.history)
        self._clock_s = self._polled_at = 0.0
        recorder.attach(self.connection)
        recorder.on_waiting = lambda process, token: self._stalls.note(process, token, recorder.now())
        self._prepare_agents()
        self.jobs = {name: JobRun(name, self) for name in scenario.jobs}
        self._faults = Faults(self)

    def _prepare_agents(self) -> None:
        run, nodes = self.recorder.history.run, self.cluster.plan.nodes
        folders = inner_folders(self.scenario, run.home, self.cluster.plan.disks)
        common = {"watched": run.watched, "checked_paths": checked_paths(self.scenario, run), "folders": folders}
        asked_at = time.monotonic()
        replies = self.connection.ask_each("begin", {node: common | self.effects.watching(node) for node in nodes})
        self.recorder.align_clock(asked_at, replies[nodes[0]]["clock"])

    def node_environment(self, node: str) -> dict[str, str]:
        probes = [
            *self.gpus.probes(node),
            *(["distlab.checks.training.replicas_probe"] if self.scenario.checks.replicas else []),
        ]
        own = {"DISTLAB_NODE": node, "DISTLAB_NODE_ADDRESS": self.cluster.addresses[node]}
        own["DISTLAB_PROBES"] = " ".join(probes)
        variables = self._base_environment | own | self.gpus.variables(node)
        return variables | self.effects.variables_of(node, self.cluster.plan.system) | self.shared_variables

    def is_up(self, node: str) -> bool:
        return self._clock_s >= self.effects.late_s.get(node, 0) and not self._faults.is_down(node)

    def will_revive(self, job: JobRun) -> bool:
        return self._faults.will_revive(job)

    def run_jobs(self) -> None:
        last_tick = self.recorder.now()
        while any(job.state != "over" for job in self.jobs.values()):
            for job in self.jobs.values():
                self._start_or_stop(job)
                job.advance()
            self._faults.advance()
            self._look_for_stalls()
            for callback in self.on_tick:
                callback()
            if self._clock_s > self.scenario.timeout:
                self._time_out()
            self.recorder.flush_if_due()
            self.connection.pump(_TICK_S if any(job.state != "over" for job in self.jobs.values()) else 0)
            now = self.recorder.now()
            self._clock_s += 0 if self.is_paused else now - last_tick
            last_tick = now
        self._faults.heal_disks()

    def _start_or_stop(self, job: JobRun) -> None:
        others = [other for other in self.jobs.values() if other is not job]
        is_needless = job.job.background and all(each.state == "over" for each in others if not each.job.background)
        has_lost_server = any(each.job.background and each.how == "failed" for each in others)
        if job.state == "running" and (is_needless or has_lost_server):
            job.end("stopped")
        elif job.state == "waiting":
            earlier = self.jobs[job.job.after] if job.job.after else None
            has_succeeded = earlier is not None and earlier.state == "over" and earlier.how in ("finished", "until")
            if is_needless or has_lost_server:
                job.end("skipped")
            elif earlier is None or earlier.is_ready or has_succeeded:
                job.begin()
            elif earlier.state == "over":
                job.end("skipped")

    def _look_for_stalls(self) -> None:
        hang_after, now = self.scenario.hang_after, self.recorder.now()
        if now - self._polled_at < min(1.0, max(0.1, hang_after / 8)):
            return
        self._polled_at = now
        running = [job for job in self.jobs.values() if job.state == "running"]
        if self.is_paused or self._faults.is_healing or any(job.has_starts_to_come for job in running):
            self._stalls.restart_clock()
        for job in running:
            roots = [start.process for start in job.starts if start.process]
            if len(roots) == len(job.starts) and self._stalls.stalled_for(job.name, roots, now) >= max(hang_after, 0.1):
                job.end("stalled")
            else:
                for node in job.ranks:
                    self.connection.tell(node, "poll", job=job.name)

    def _time_out(self) -> None:
        for job in self.jobs.values():
            is_awaited = not job.job.background or not job.is_ready
            if job.state == "running" and is_awaited:
                job.end("timeout")

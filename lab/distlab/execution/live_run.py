"""A run in progress: it starts the jobs in their order, fires the faults, and keeps the time limits."""

from __future__ import annotations

from collections.abc import Callable

from distlab.execution.context import RunContext
from distlab.execution.faults import Faults
from distlab.execution.job_run import JobRun
from distlab.execution.stalls import StallWatch
from distlab.execution.step_gates import StepGates
from distlab.execution.write_delays import WriteDelays
from distlab.protocol.requests import Poll

_TICK_S, _SHORT_TICK_S = 0.05, 0.005


class LiveRun:
    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.on_tick: list[Callable[[], None]] = [context.clocks.advance] if context.clocks else []
        self.stalls = StallWatch(context.recorder.history)
        self._polled_at = 0.0
        recorder = context.recorder
        recorder.on_waiting.append(lambda report: self.stalls.note(report.process, report.token, recorder.now()))
        self._gates = StepGates(context, lambda job: self.jobs[job].ranks_to_come())
        self._delays = WriteDelays(context, lambda job: self.jobs[job].ranks_to_come())
        self.jobs: dict[str, JobRun] = {name: JobRun(name, context, self._gates) for name in context.scenario.jobs}
        self._faults = Faults(context, self.jobs, self._gates)

    def run_jobs(self) -> None:
        last_tick = self.context.recorder.now()
        while any(job.state != "over" for job in self.jobs.values()):
            self._gates.advance()
            for job in self.jobs.values():
                self._start_or_stop(job)
                job.advance()
            self._faults.advance()
            self._delays.advance()
            self._look_for_stalls()
            for callback in self.on_tick:
                callback()
            if self.context.clock_s > self.context.scenario.timeout:
                self._time_out()
            self.context.recorder.flush_if_due()
            tick_s = _SHORT_TICK_S if self._delays.is_looking else _TICK_S
            self.context.connection.pump(tick_s if any(job.state != "over" for job in self.jobs.values()) else 0)
            now = self.context.recorder.now()
            # A grace has its own limit.
            is_in_grace = any(job.state == "warned" for job in self.jobs.values())
            passed_s = 0 if self.context.is_paused or is_in_grace else now - last_tick
            self.context.clock_s += passed_s
            self.context.lateness_s += 0 if any(job.is_spawning for job in self.jobs.values()) else passed_s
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
        hang_after, now = self.context.scenario.hang_after, self.context.recorder.now()
        if now - self._polled_at < min(1.0, max(0.1, hang_after / 8)):
            return
        self._polled_at = now
        running = [job for job in self.jobs.values() if job.state == "running"]
        if self.context.is_paused or self._faults.is_healing or any(job.has_starts_to_come for job in running):
            self.stalls.restart_clock()
            self._gates.restart_clock()
            for until in filter(None, (job.until for job in running)):
                until.restart_clock()
        for job in running:
            roots = [start.process for start in job.starts if start.process]
            if len(roots) == len(job.starts) and self.stalls.stalled_for(job.name, roots, now) >= max(hang_after, 0.1):
                job.end("stalled")
            else:
                for node in job.ranks:
                    self.context.connection.tell(node, Poll(job=job.name))

    def _time_out(self) -> None:
        for job in self.jobs.values():
            is_awaited = not job.job.background or not job.is_ready
            if job.state == "running" and job.awaits_preemption and self.context.scenario.until_of(job.name):
                # It was the lab that kept `until` from stopping it. The `faults` check says so.
                job.end("until")
            elif job.state == "running" and is_awaited:
                job.end("until" if job.until and job.until.is_stopping else "timeout")

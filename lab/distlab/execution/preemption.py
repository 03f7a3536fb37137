"""One preemption of a job: the warning, the grace, the kill, and the next attempt."""

from __future__ import annotations

import re
from collections import defaultdict

from distlab.cluster.tunnel import Tunnel
from distlab.execution.collecting import checked_paths
from distlab.execution.context import RunContext
from distlab.execution.job_run import JobRun
from distlab.history.batch_scripts import is_python, is_script, is_slurms
from distlab.history.roster import Process
from distlab.launchers.base import Start
from distlab.protocol.events import FaultFired, FileChanged, Preempted
from distlab.protocol.reports import REQUEUE_DISABLED, REQUEUED, RequeueTunnel
from distlab.protocol.requests import AskForCalls, ForgetNfsCache, LookAtJob, TakeSnapshots, Warn
from distlab.scenario.model.faults import Preempt

# Once a job has asked to be requeued, it is ended when it has had no file open for this long.
_QUIET_AFTER_REQUEUE_S = 1.0


class Preemption:
    def __init__(self, index: int, settings: Preempt, job: JobRun, context: RunContext) -> None:
        self._index, self._settings, self._job, self._context = index, settings, job, context
        self._recorder, self._connection = context.recorder, context.connection
        self._roster = context.recorder.history.roster
        self._event: Preempted | None = None
        self._awaited: list[Process] = []
        self._programs_of_script: list[Process] = []
        """The ranks of a batch script that alone is warned."""
        self._grace_ends_at = 0.0
        self._busy_at: float | None = None
        """When the job asked to be requeued, or since then last had a file open."""
        self.is_over = False
        self._recorder.on_tunnel.append(self._on_tunnel)

    def begin(self) -> bool:
        """False if the job has no rank to preempt just now."""
        job, settings, policy = self._job, self._settings, self._job.launcher.preemption_policy()
        name = settings.signal or policy.signal
        grace_s = 0.0 if name == "KILL" else policy.grace_s if settings.grace is None else settings.grace
        alive = [each for each in self._part(job.preemptible(settings)) if not each.exit]
        warned = self._programs(alive)
        if job.state != "running" or not warned or job.launcher.is_failing(job.starts):
            return False
        self._connection.ask_all(job.ranks, AskForCalls(job=job.name))
        name = name if grace_s else "KILL"
        effect = f"SIG{name}, and SIGKILL after {grace_s:g} s" if grace_s else "SIGKILL"
        fired = FaultFired(index=self._index, kind="preempt", target=job.name, effect=effect)
        fired.processes = [each.id for each in alive]
        self._recorder.add(fired)
        self._event = Preempted(
            job=job.name, index=self._index, signal=name, signalled_at=fired.time, grace_s=grace_s, attempt=0
        )
        self._grace_ends_at = fired.time + grace_s
        job.state = "warned"
        if grace_s:
            is_for_script = policy.is_for_script and name == policy.signal
            self._programs_of_script = warned if is_for_script else []
            job.launcher.on_warning(have_ranks_had_sigterm=name == "TERM" and not is_for_script)
            self._warn(self._event, [each for each in alive if is_script(each)] if is_for_script else warned)
        else:
            self._finish(self._event)
        return True

    def _part(self, starts: list[Start] | None) -> list[Process]:
        """The processes that come from these starts, or all the job's."""
        roots = {each.process for each in starts or []}
        own = (each for each in self._roster.processes.values() if each.job == self._job.name)
        return [each for each in own if starts is None or not roots.isdisjoint(each.lineage())]

    def _programs(self, alive: list[Process]) -> list[Process]:
        """What each rank runs, less its launcher, the shells around it, and its own workers."""
        own = [x for x in alive if self._roster.actor(x.id).role == "rank" and not x.is_pooled and not is_slurms(x)]
        principals = [each for each in own if each.joining or each.identity]
        around = {ancestor for each in principals for ancestor in each.lineage()[1:] if not ancestor.joining}
        programs = []
        for rank in (each for each in principals if each not in around):
            below = [each for each in own if rank in each.lineage() and is_python(each)]
            outermost = [each for each in below if not any(other in below for other in each.lineage()[1:])]
            programs += [rank] if rank.joining else outermost or [rank]
        # A batch script stands for a rank only if it has started none.
        return [each for each in programs if not is_script(each) or is_python(each)] or programs

    def _warn(self, event: Preempted, warned: list[Process]) -> None:
        scripts = list(filter(is_script, self._part(self._job.preemptible(self._settings))))
        around = {ancestor for each in warned for ancestor in each.lineage()[1:]} | set(scripts)
        around = {each for each in around if not each.exit and self._roster.actor(each.id).role != "launcher"}
        # Slurm's `--signal` leaves the batch script out, and its own SIGTERM does not.
        trapping = [each for each in around if not is_script(each) or event.signal == "TERM"]
        request = Warn(
            signal=f"SIG{event.signal}",
            processes=[each.id for each in warned],
            if_caught=[each.id for each in trapping],
        )
        replies = self._connection.ask_all(self._job.ranks, request)
        event.handlers = [each for reply in replies.values() for each in reply.processes]
        self._awaited = [*warned, *around] if event.handlers else list(warned)
        self._awaited += self._programs_of_script

    def _on_tunnel(self, tunnel: Tunnel) -> bool:
        if not isinstance(tunnel.opening, RequeueTunnel) or self._event is None or self.is_over:
            return False
        if self._roster.processes[tunnel.opening.process].job != self._job.name:
            return False
        may_requeue = self._job.launcher.preemption_policy().requeues
        if may_requeue:
            self._busy_at, self._event.was_requested = self._recorder.now(), True
        tunnel.send(REQUEUED if may_requeue else REQUEUE_DISABLED)
        tunnel.close()
        return True

    def advance(self) -> None:
        if (event := self._event) is None or self.is_over or self._context.is_paused:
            return
        now = self._recorder.now()
        if self._busy_at is not None and self._open_files():
            self._busy_at = now
        is_quiet = self._busy_at is not None and now - self._busy_at > _QUIET_AFTER_REQUEUE_S
        if is_quiet or all(each.exit for each in self._awaited):
            self._finish(event)
        elif now >= self._grace_ends_at:
            event.outlasted = [each for each in event.handlers if not self._roster.processes[each].exit]
            event.outlasted += [each.id for each in self._programs_of_script if not each.exit]
            if event.outlasted:
                event.unfinished = self._open_files()
                self._connection.ask_all(self._job.ranks, TakeSnapshots(job=self._job.name))
            self._finish(event)

    def _open_files(self) -> dict[str, list[str]]:
        context = self._context
        is_checked = re.compile(checked_paths(context.scenario, context.observations, self._recorder.history.run)).match
        # A file that was open before the warning is a log.
        since = self._event.signalled_at if self._event else 0
        opened = {(x.process, x.path) for x in self._recorder.history.of(FileChanged) if x.time >= since}
        files = defaultdict(list)
        for reply in self._connection.ask_all(self._job.ranks, LookAtJob(job=self._job.name)).values():
            for activity in reply.processes:
                for path in filter(is_checked, activity["writing"]):
                    if (activity["process"], path) in opened:
                        files[activity["process"]].append(path)
        return dict(files)

    def _finish(self, event: Preempted) -> None:
        job = self._job
        if event.grace_s:
            self._connection.ask_all(job.ranks, AskForCalls(job=job.name))
        starts = job.preemptible(self._settings)
        while starts is not None and not job.has_starts_to_come and not all(each.process for each in starts):
            self._connection.pump(0.01)
        job.kill_all(None if starts is None else [each.id for each in self._part(starts)])
        # Also where the ranks had finished, and so none was killed.
        self._connection.ask_all(job.ranks.keys() & {each.node for each in self._part(starts)}, ForgetNfsCache())
        actors = [self._roster.actor(each.id) for each in self._roster.principals(job.name)]
        event.attempt = max((actor.attempt for actor in actors), default=0) + 1
        self.is_over = True
        if starts is not None:
            self._requeue_part(event, starts)
            return
        if not job.launcher.preemption_policy().requeues:
            self._recorder.add(event)
            job.end("stopped")
            return
        job.plan_restart(self._settings)
        event.ranks = job.ranks
        self._recorder.add(event)
        job.restart()

    def _requeue_part(self, event: Preempted, starts: list[Start]) -> None:
        job, ended = self._job, set(self._part(starts))
        event.spared = [each.id for each in self._part(None) if not each.exit and each not in ended]
        goes_on = job.launcher.requeue(event.was_requested)
        event.ranks = job.ranks if goes_on else {}
        self._recorder.add(event)
        if goes_on:
            job.go_on_without(starts)
        else:
            job.end("stopped")

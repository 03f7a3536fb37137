"""What is known of a job that failed or stalled, before it is explained."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from distlab.checks.failure.divergence import Divergence, first_divergence
from distlab.checks.naming_ranks import nodes_of, ranks_of
from distlab.history.failed_processes import FailedProcess, failed_processes
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Actor
from distlab.protocol.events import JobEnded, ProcessEvent, Snapshot
from distlab.scenario.model.scenario import Scenario


@dataclass
class FailedJob:
    scenario: Scenario
    history: History
    job: str
    ending: JobEnded
    failures: list[FailedProcess]

    @classmethod
    def of(cls, scenario: Scenario, history: History, job: str) -> FailedJob | None:
        """None if the job did not fail. Deaths by a fault alone are no failure while some rank survives."""
        ending = history.ending(job)
        if ending is None or ending.how == "skipped":
            return None
        failures = failed_processes(history, job)
        ranks = history.ranks_of(job)
        has_survivor = not ranks or not all(map(history.was_killed, ranks))
        has_failure = any(each.actor.role != "launcher" and each.fault is None for each in failures)
        if ending.has_failed or has_failure or not has_survivor:
            return cls(scenario, history, job, ending, failures)
        return None

    @property
    def is_stuck(self) -> bool:
        return self.ending.is_stuck

    @cached_property
    def first(self) -> FailedProcess | None:
        """The failure that came first by cause. A job that got stuck without one has none."""
        for causes in (("own", "fault"), ("lost-peer",), ("secondary",)):
            # A launcher that gives up is the cause only if no rank is.
            for role in ("rank", "worker", "launcher"):
                chosen = [each for each in self.failures if each.cause in causes and each.actor.role == role]
                if role == "launcher" and any(each.actor.role != "launcher" for each in self.failures):
                    continue
                if chosen:
                    return chosen[0]
        return None

    @cached_property
    def suspects(self) -> list[FailedProcess]:
        """The failures that an explanation must account for: the first cause, or all if all are victims."""
        if self.first is None or self.first.cause in ("own", "fault"):
            return [self.first] if self.first else []
        return [each for each in self.failures if each.cause == self.first.cause]

    def has_another_error(self, failure: FailedProcess) -> bool:
        """Whether it and the first failure each had an error of their own, and not the same one."""
        first, error = self.first, failure.exception
        if not (first and first.exception and error):
            return False
        return first.cause == failure.cause == "own" and error.type != first.exception.type

    def source_of(self, failure: FailedProcess) -> str | None:
        """A rank that a library spawned may have no line of the user's. Its parent then fails at the call that did."""
        parents = [each for each in self.failures if each.process in failure.process.lineage()[1:]]
        stacks = [failure.stack, *(each.stack for each in parents)]
        return self.history.source(next(filter(self.history.user_frame, stacks), failure.stack))

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        """Where the job's processes were at the end. The probe's own account is the richer, and wins."""
        by_process: dict[str, Snapshot] = {}
        for event in self.history.of(Snapshot):
            process = self.history.roster.processes[event.process]
            if process.job == self.job and not process.preemption:
                by_process.setdefault(event.process, event)
        return list(by_process.values())

    @cached_property
    def divergence(self) -> Divergence | None:
        return first_divergence(self.history, self.job)

    @cached_property
    def ranks(self) -> dict[int, Actor]:
        """Those of the last attempt of the launch in which the job failed or got stuck."""
        roster = self.history.roster
        stuck = max((roster.actor(each.process).launch for each in self.snapshots), default=0)
        launch = self.first.actor.launch if self.first else stuck
        # A driver has rank 0 too, and comes before its workers.
        actors = [roster.actor(each.id) for each in roster.principals(self.job) if each.role != "starter"]
        now = (launch, roster.last_attempt(self.job, launch))
        return {each.rank: each for each in actors if each.rank is not None and (each.launch, each.attempt) == now}

    def troubled_since(self, event: ProcessEvent) -> float | None:
        """When the rank behind an event failed or was found stuck, if it is one that needs explaining."""
        process, actor = self.history.roster.processes[event.process], self.history.actor(event)
        if process.job != self.job:
            return None
        for suspect in self.suspects:
            if suspect.actor == actor or (suspect.actor.role == "rank" and suspect.process in process.lineage()):
                return suspect.time
        if self.first and self.first.cause in ("own", "fault"):
            return None
        principal = next((each for each in process.lineage() if each.identity or each.joining), process)
        return self.ending.time if principal.ended >= self.ending.time else None

    def finding(self, kind: str, message: str, culprits: list[Actor], **details: object) -> Finding:
        fields = {
            "ranks": ranks_of(culprits),
            "nodes": nodes_of(culprits),
            "time": self.ending.time,
            **details,
        }
        return Finding.model_validate({"kind": kind, "message": message, "job": self.job, **fields})

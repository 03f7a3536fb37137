"""The jobs that Slurm knows of, and when each may start."""

from __future__ import annotations

import itertools
import signal
from collections import Counter

from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.spool import first_job_id
from distlab.launchers.slurm.step import Services
from distlab.launchers.slurm.submission import Dependency, Submission

NEVER = "DependencyNeverSatisfied"


class Queue:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.jobs: list[BatchJob] = []
        # The scenario's other jobs count too, and no two may have one id.
        self._ids = itertools.count(first_job_id(services.layout), len(services.layout.scenario.jobs))
        self._waiting: list[tuple[Call, list[BatchJob]]] = []

    @property
    def running(self) -> list[BatchJob]:
        return [job for job in self.jobs if job.state == "RUNNING"]

    @property
    def is_idle(self) -> bool:
        return all(job.is_over or job.reason == NEVER for job in self.jobs)

    def named(self, name: str) -> list[BatchJob]:
        return [job for job in self.jobs if job.is_named(name)]

    def with_id(self, job_id: str) -> BatchJob | None:
        return next((job for job in self.running if job_id in (str(job.id), job.label)), None)

    def job_of(self, call: Call) -> BatchJob | None:
        """The running job from which a program was called."""
        lineage = call.caller.lineage()
        for job in self.running:
            if any(start.process in lineage for start in job.starts):
                return job
        return self.with_id(call.request.env.get("SLURM_JOB_ID", ""))

    def submit(self, submission: Submission, most_elements: int | None = None) -> list[BatchJob]:
        submission.id = next(self._ids)
        parent = self.job_of(submission.call) if submission.call else None
        indexes: list[int | None] = [*submission.array.indexes] if submission.array else [None]
        jobs = [BatchJob(submission, index, parent, self.services) for index in indexes[:most_elements]]
        self.jobs += jobs
        return jobs

    def answer_at_end(self, call: Call, jobs: list[BatchJob]) -> None:
        self._waiting.append((call, jobs))

    def advance(self, may_start: bool) -> None:
        for job in self.running:
            job.advance()
            if job.state != "RUNNING" and not self.is_idle:
                # What the script left behind would be in the way of the next job.
                job.signal_script(signal.SIGKILL, with_children=True)
        for call, jobs in [each for each in self._waiting if all(job.is_over for job in each[1])]:
            self._waiting.remove((call, jobs))
            call.exit(max(job.status if job.status > 0 else int(job.state != "COMPLETED") for job in jobs))
        if may_start and not any(job.is_warned for job in self.running):
            self._schedule()

    def _schedule(self) -> None:
        running = self.running
        elements = Counter(job.submission for job in running)
        for job in (each for each in self.jobs if each.state == "PENDING"):
            submission = job.submission
            if reason := self._unmet_dependency(job):
                job.reason = reason
                if reason == NEVER and submission.flags.get("kill-on-invalid-dep") == "yes":
                    job.settle("CANCELLED")
            elif submission.array and elements[submission] >= submission.array.at_once:
                job.reason = "JobArrayTaskLimit"
            elif len(nodes := self._free_nodes(job, running)) < len(submission.shape.tasks):
                job.reason = "Resources"
            else:
                if submission.array and job.index != submission.array.indexes[-1] and job.id == submission.id:
                    job.id = next(self._ids)
                job.begin(nodes[: len(submission.shape.tasks)])
                running.append(job)
                elements[submission] += 1

    def _free_nodes(self, job: BatchJob, running: list[BatchJob]) -> list[str]:
        """Jobs never share a node, since they might choose the same port.

        A job's own submitter is an exception unless it is training, since it may be waiting for this job.
        """
        busy = set[str]()
        for other in running:
            is_training = any(step.is_running and len(step.tasks) > 1 for step in other.steps)
            if other.allocation and (is_training or not job.descends_from(other)):
                busy.update(other.allocation.nodes)
        return [node for node in self.usable_nodes(job.submission) if node not in busy]

    def usable_nodes(self, submission: Submission) -> list[str]:
        """With no shared folder, only the submitter's node has the files that it wrote for the job."""
        layout, call = self.services.layout, submission.call
        return [call.caller.node] if call and not layout.history.run.shared else list(layout.ranks)

    def _unmet_dependency(self, job: BatchJob) -> str | None:
        answers = [self._is_met(each, job) for each in job.submission.dependencies]
        if job.submission.needs_every_dependency:
            return NEVER if False in answers else "Dependency" if None in answers else None
        return None if True in answers else "Dependency" if None in answers else NEVER

    def _is_met(self, dependency: Dependency, job: BatchJob) -> bool | None:
        """None if it may yet be."""
        if dependency.kind == "singleton":
            earlier = self.jobs[: self.jobs.index(job)]
            namesakes = [each for each in earlier if each.submission.name == job.submission.name]
            return all(each.is_over or each.reason == NEVER for each in namesakes) or None
        others = self.named(dependency.job)
        if dependency.kind == "aftercorr":
            others = [each for each in others if each.index == job.index] or others
        if any(each.state == "PENDING" and each.reason == NEVER for each in others):
            return False
        if dependency.kind == "after":
            return all(each.state != "PENDING" for each in others) or None
        if not all(each.is_over for each in others):
            return None
        have_completed = all(each.state == "COMPLETED" for each in others)
        return {"afterany": True, "afternotok": not have_completed}.get(dependency.kind, have_completed)

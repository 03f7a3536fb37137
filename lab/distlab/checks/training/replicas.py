"""`replicas`: the ranks' copies of a model stay one model, and its weights stay finite."""

from __future__ import annotations

from collections.abc import Iterable

from distlab.base.words import counted
from distlab.checks.base import Check, Outcome
from distlab.checks.training import replicas_probe
from distlab.checks.training.drift import REPLICA_DRIFT, Replicas, replicas_in
from distlab.checks.training.idleness import common_reason
from distlab.checks.training.non_finite import NON_FINITE, judge_finiteness
from distlab.checks.training.older_replicas import ReplicaDigest, older_trainees
from distlab.checks.training.teams import NO_STEP, Training, ambiguity, first_of_each_job, steps_of, trainings_of
from distlab.history.coverage import was_recorded
from distlab.history.observations import Probe
from distlab.history.result import Note, Reason
from distlab.history.runs import Run, Runs
from distlab.history.training.reading import read_trainees
from distlab.protocol.events import Probed
from distlab.scenario.model.declarations import NoSettings


class ReplicasCheck(Check):
    name = "replicas"
    description = "Checks that the ranks' copies of a model stay the same, and that its weights stay finite."
    kinds = (REPLICA_DRIFT, NON_FINITE)
    events = (ReplicaDigest,)
    is_default = True

    def observe(self, settings: NoSettings) -> list[Probe]:
        return [Probe(replicas_probe)]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        run, outcome = runs.main, Outcome()
        trainings = trainings_of(run, older_trainees(run.history) or read_trainees(run))
        compared: list[Replicas] = []
        for training in trainings:
            judge_finiteness(training, outcome)
            if training.is_ambiguous:
                outcome.unknown.append(ambiguity(training))
            else:
                compared += replicas_in(training)
        for replicas in compared:
            if (drift := replicas.drift()) and replicas.role != "statistic":
                outcome.findings.append(drift)
            elif drift:
                message = f"{drift.message}. That is harmless if it is a statistic that each rank keeps for itself"
                outcome.notes.append(Note(kind="own-buffer", message=message, job=drift.job, ranks=drift.ranks))
        outcome.findings = first_of_each_job(outcome.findings)
        outcome.summary = _summary(trainings, [each for each in compared if each.role == "trained" and each.steps])
        if outcome.summary is None:
            is_recorded = was_recorded(run.history, Probed) or "replicas" in run.scenario.checks
            outcome.nothing_to_check = _why_nothing_was_compared(run, trainings) if is_recorded else _NOT_RECORDED
        return outcome


_NOT_RECORDED = Reason("not-recorded", "this run did not record what replicas needs; run the job again")


def _summary(trainings: list[Training], compared: list[Replicas]) -> str | None:
    if compared:
        trainees = {copy.trainee for each in compared for copy in each.copies}
        steps = counted(steps_of(trainees), "optimizer step")
        if any(each.are_averaged for each in compared):
            return f"the replicas are averaged now and then, and stayed finite for {steps}"
        return f"the replicas agree after {steps}"
    if split := [each for training in trainings if _is_split(training) for each in training.trainees]:
        steps = counted(steps_of(split), "optimizer step")
        return f"the weights stayed finite for {steps}; the ranks split the model, so no copies were compared"
    return None


def _is_split(training: Training) -> bool:
    followed = [each for each in training.trainees if each.models]
    keepers = {tensor.keeper for each in followed for model in each.models for tensor in model.tensors}
    return len(followed) > 1 and ("sharded" in keepers or any(each.shared for each in followed))


def _why_nothing_was_compared(run: Run, trainings: Iterable[Training]) -> str:
    if not (sizes := [len(training.trainees) for training in trainings]):
        return common_reason(run.history) or NO_STEP
    if max(sizes) == 1:
        return "no process group had two ranks that train, so there were no replicas to compare"
    return "each rank trained a model of its own, so there were no replicas to compare"

"""Finds, in the run itself, the data-parallel training that the experiments are about."""

from __future__ import annotations

from dataclasses import dataclass

from distlab.checks.gradients.settings import Experiment
from distlab.checks.training.drift import replicas_in
from distlab.checks.training.teams import NO_STEP, Training, trainings_of
from distlab.history.runs import Run
from distlab.history.training.reading import read_trainees

_ROUNDS = 3
_MOST_STEPS_IN_A_ROUND = 6


class NotComparable(Exception):
    """Says why one process's step says nothing about the ranks'."""


@dataclass
class Subject:
    training: Training
    experiment: Experiment

    @property
    def job(self) -> str:
        return self.training.job

    @property
    def has_drifted(self) -> bool:
        return any(each.role == "trained" and each.drift() for each in replicas_in(self.training))


def subject_of(run: Run) -> Subject:
    """The first training of the main job, or else of any. Raises NotComparable."""
    trainings = trainings_of(run, read_trainees(run))
    if not trainings:
        raise NotComparable(NO_STEP)
    if not run.has_succeeded:
        raise NotComparable("the job did not finish, so its step was not compared with one process's")
    if not (several := [each for each in trainings if len(each.trainees) > 1]):
        raise NotComparable("no process group had two ranks that train, so there was nothing to compare one with")
    training = min(several, key=lambda each: each.job != run.scenario.main_job)
    first, *others = training.trainees
    if run.scenario.jobs[training.job].traits.has_open_ranks or training.is_ambiguous:
        raise NotComparable("the job chooses its own number of ranks, so the lab cannot run it as one process")
    if not all(each.steps and training.are_data_parallel(first, each) for each in others):
        raise NotComparable(
            "the ranks split the model, or train several, so one process cannot take their step; "
            "run the job with data parallelism alone"
        )
    optimizers = [each.optimizer for each in first.steps[: 2 * _MOST_STEPS_IN_A_ROUND]]
    lengths = range(1, min(_MOST_STEPS_IN_A_ROUND, len(optimizers)) + 1)
    length = next((each for each in lengths if optimizers[each:] == optimizers[:-each]), 1)
    before_the_first = first.steps[0].number - 1
    experiment = Experiment(
        world=len(training.trainees),
        rounds=max(1, min(_ROUNDS, min(len(each.steps) for each in training.trainees) // length)),
        steps_in_a_round=length,
        backwards=max(1, sum(each.step == before_the_first for each in first.losses[:4096])),
    )
    return Subject(training, experiment)

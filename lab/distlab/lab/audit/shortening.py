"""Tells when a job trains for too long to be run many times, and at which step to stop it."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right

from distlab.checks.files.outside import WRITES
from distlab.checks.resume.saves import has_a_checkpoints_name
from distlab.history.history import History
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training.reading import read_trainees
from distlab.history.training.trainee import Trainee
from distlab.protocol.events import FileChanged

# An audit is some twenty runs. A job that has yet to save or evaluate gets longer, since those checks would be lost.
SHORT_SHARE, _LONGEST_SHARE = 1 / 40, 1 / 8
_SAVES, _PASSES = 3, 2
_STEPS_AFTERWARDS = 4


def step_to_stop_at(so_far: Run, budget_s: float) -> int | None:
    """None while the job may go on."""
    try:
        # What is read of a history is kept with it, and this one still grows.
        trainees = read_trainees(Run(so_far.scenario, History(so_far.history.events), so_far.folder))
    except MissingEvidence:
        return None
    if not (stepping := [each for each in trainees if each.steps]):
        return None
    first, taken = stepping[0], min(each.steps[-1].number for each in stepping)
    times = [step.time for step in first.steps]
    trained_s = times[-1] - times[0]
    if trained_s < budget_s * SHORT_SHARE:
        return None
    marks = [_saves(so_far.history, times)[:_SAVES], _evaluations(first)[:1], _passes(first)[:_PASSES]]
    reached = [step + _STEPS_AFTERWARDS for steps in marks for step in steps if step + _STEPS_AFTERWARDS <= taken]
    if len(reached) == _SAVES + 1 + _PASSES:
        return max(reached)
    if trained_s < budget_s * _LONGEST_SHARE:
        return None
    in_short_time = min(taken, bisect_right(times, times[0] + budget_s * SHORT_SHARE))
    return max([_round_down(in_short_time), *reached])


def _saves(history: History, times: list[float]) -> list[int]:
    """The steps after which a rank wrote what looks like a checkpoint. Logs and pictures come sooner."""
    writes = (
        each for each in history.of(FileChanged) if each.how in WRITES and has_a_checkpoints_name(history, each.path)
    )
    return sorted({bisect_left(times, each.time) for each in writes} - {0})


def _evaluations(trainee: Trainee) -> list[int]:
    steps = [each.first_step for each in trainee.passes_for("evaluation")]
    return sorted({*steps, *(each.step for each in trainee.evaluated_inputs)})


def _passes(trainee: Trainee) -> list[int]:
    """The step at which each pass of training began. A job with no loader has no second pass to wait for."""
    return [each.first_step for each in trainee.passes_for("training")] or [0] * _PASSES


def _round_down(steps: int) -> int:
    """To 1, 2 or 5 times a power of ten, so that the machine's load seldom changes the choice."""
    power = int(10 ** math.floor(math.log10(steps)))
    return max(factor * power for factor in (1, 2, 5) if factor * power <= steps)

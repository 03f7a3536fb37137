"""The page's view of training: each rank's loss and gradient norm by step, and the samples that it saw."""

from __future__ import annotations

import heapq
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from distlab.base.words import name_ranks
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training.reading import read_trainees
from distlab.history.training.trainee import Trainee
from distlab.report.html.samples import sample_maps

MOST_TRAININGS, MOST_RANKS, MOST_OPTIMIZERS = 8, 64, 4
MOST_POINTS, POINTS_OF_ALL_RANKS = 400, 6400


class Series:
    """One rank's values, in the order of their steps. A step with no value is a gap in the curve."""

    def __init__(self, steps: Iterable[int], values: Iterable[tuple[int, float]]) -> None:
        self.steps, self._steps_of_values, self.values = array("I", steps), array("I"), array("d")
        for step, value in values:
            self._steps_of_values.append(step)
            self.values.append(value)
            if not self.steps or step > self.steps[-1]:
                self.steps.append(step)

    def between(self, first: float, last: float) -> Iterator[tuple[int, float]]:
        places = range(bisect_left(self._steps_of_values, first), bisect_right(self._steps_of_values, last))
        return ((self._steps_of_values[at], self.values[at]) for at in places)


def training_views(run: Run) -> dict[str, Any] | None:
    """None if no rank took an optimizer step."""
    try:
        trainees = read_trainees(run)
    except MissingEvidence:
        return None  # The checks that need it say why.
    teams: dict[object, list[Trainee]] = defaultdict(list)
    for each in trainees:
        if each.steps or each.passes:
            teams[each.actor.cohort, each.group].append(each)
    trained = [team for team in teams.values() if any(each.steps for each in team)]
    views = [_view(run, team) for team in trained[:MOST_TRAININGS]]
    return {"views": views, "more": len(trained) - len(views)} if views else None


def _view(run: Run, team: list[Trainee]) -> dict[str, Any]:
    actor, shown = team[0].actor, team[:MOST_RANKS]
    is_restarted = run.history.roster.last_attempt(actor.job, actor.launch) > 0
    name = [
        actor.job,
        *[f"launch {actor.launch}"] * bool(actor.launch),
        *[f"attempt {actor.attempt + 1}"] * is_restarted,
    ]
    return {
        "name": ", ".join(name),
        "job": actor.job,
        "ranks": [each.actor.rank for each in shown],
        "moreRanks": len(team) - len(shown),
        "steps": max(len(each.steps) for each in team),
        "curves": _curves(shown),
        **sample_maps(run.history, team, len(shown)),
    }


def _curves(team: list[Trainee]) -> list[dict[str, Any]]:
    """Each optimizer has its own, or a GAN's two losses would make one zigzag."""
    optimizers = sorted({step.optimizer for each in team for step in each.steps})
    # Some jobs make a new one for each phase, or one for each parameter.
    chosen = [{each} for each in optimizers] if len(optimizers) <= MOST_OPTIMIZERS else [set(optimizers)]
    curves = []
    for number, own in enumerate(chosen, 1):
        suffix = f", optimizer {number}" * (len(chosen) > 1)
        curves.append(_curve(f"loss{suffix}", team, [_losses(each, own) for each in team]))
        curves.append(_curve(f"gradient norm{suffix}", team, [_norms(each, own) for each in team]))
    return [each for each in curves if each]


def _steps(trainee: Trainee, optimizers: set[int]) -> Iterator[int]:
    return (step.number for step in trainee.steps if step.optimizer in optimizers)


def _losses(trainee: Trainee, optimizers: set[int]) -> Series:
    values = (
        (loss.step + 1, loss.value)
        for loss in trainee.losses
        # A last backward pass that no step followed may be the one that ended the job.
        if (step := trainee.step(loss.step + 1)) and step.optimizer in optimizers and loss.value is not None
    )
    return Series(_steps(trainee, optimizers), values)


def _norms(trainee: Trainee, optimizers: set[int]) -> Series:
    own = (step for step in trainee.steps if step.optimizer in optimizers)
    return Series(
        _steps(trainee, optimizers), ((s.number, s.gradient_norm) for s in own if s.gradient_norm is not None)
    )


def _curve(label: str, team: list[Trainee], ranks: list[Series]) -> dict[str, Any] | None:
    """A point stands for a stretch of steps, of which `steps` has the first and the last."""
    if not any(series.values for series in ranks):
        return None
    steps = array("I", (step for step, _ in groupby(heapq.merge(*(series.steps for series in ranks)))))
    stride = math.ceil(len(steps) / min(MOST_POINTS, POINTS_OF_ALL_RANKS // len(ranks)))
    stretches = [steps[start : start + stride] for start in range(0, len(steps), stride)]
    return {
        "label": label,
        "stride": stride,
        "trouble": _first_trouble(team, ranks),
        "steps": [[each[0], each[-1]] for each in stretches],
        "points": [[_point(series, each) for each in stretches] for series in ranks],
    }


def _point(series: Series, steps: Sequence[int]) -> list[Any] | None:
    """`[mean, lowest, highest, trouble]`. The numbers are of the finite values, and trouble names the first other."""
    values = list(series.between(steps[0], steps[-1]))
    if not values:
        return None
    trouble = next((f"{_spelled(value)} at step {step}" for step, value in values if not math.isfinite(value)), None)
    if not (finite := [value for _, value in values if math.isfinite(value)]):
        return [None, None, None, trouble]
    numbers = (sum(value / len(finite) for value in finite), min(finite), max(finite))
    return [*(float(f"{each:.5g}") for each in numbers), trouble]


def _first_trouble(team: list[Trainee], ranks: list[Series]) -> str | None:
    odd = [
        (step, trainee.actor.rank or 0, value)
        for trainee, series in zip(team, ranks, strict=True)
        for step, value in series.between(0, math.inf)
        if not math.isfinite(value)
    ]
    if not odd:
        return None
    first, _, value = min(odd, key=lambda each: each[0])
    return f"{_spelled(value)} at step {first:,} on {name_ranks(rank for step, rank, _ in odd if step == first)}"


def _spelled(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)

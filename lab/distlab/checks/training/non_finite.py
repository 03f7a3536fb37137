"""`non-finite`: weights became NaN or infinite."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from distlab.base.words import counted, name_ranks
from distlab.checks.base import Outcome
from distlab.checks.naming_ranks import at, nodes_of
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.result import Finding, Note
from distlab.history.training.trainee import Look, Loss, Model, Trainee
from distlab.scenario.model.declarations import FindingKind

NON_FINITE = FindingKind("non-finite", "weights became NaN or infinite", moves_with_shape=True)


class _Onset(NamedTuple):
    trainee: Trainee
    model: Model
    look: Look
    has_lasted: bool


def _onsets(trainee: Trainee) -> Iterator[_Onset]:
    sound = [each for each in trainee.models if len(each.looks) > 1 and not each.looks[-1].non_finite]
    for model in trainee.models:
        broken = [at for at, look in enumerate(model.looks) if look.non_finite]
        if has_lasted := bool(broken) and broken[-1] == len(model.looks) - 1:
            # The beginning of the last stretch.
            broken = [place for n, place in enumerate(broken) if broken[-1] - place == len(broken) - 1 - n]
        if broken:
            # A search for a learning rate lets a copy diverge, and then trains another.
            later = (each for each in sound if each.looks[0].step >= model.last_step)
            is_replaced = any(each.architecture == model.architecture for each in later)
            yield _Onset(trainee, model, model.looks[broken[0]], has_lasted and not is_replaced)


def judge_finiteness(training: Training, outcome: Outcome) -> None:
    onsets = [onset for trainee in training.trainees for onset in _onsets(trainee)]
    if not onsets:
        return
    onsets = [each for each in onsets if each.has_lasted] or onsets
    first = min(onsets, key=lambda each: (each.look.step, each.look.moment != "after"))
    look, history = first.look, training.run.history
    last_step = look.step - (look.moment == "after")
    bad_losses = {each: loss for each in training.trainees if (loss := _bad_loss(each, last_step))}
    struck = [each.trainee for each in onsets if each.look.step == look.step]
    blamed = list(bad_losses) or struck
    tensor = min((first.model.tensors[at] for at in look.non_finite), key=lambda each: each.role != "trained")
    when = f"in optimizer step {look.step}" if look.moment == "after" else f"before optimizer step {look.step + 1}"
    source = history.source(look.stack) or next((history.source(each.stack) for each in first.trainee.losses), None)
    message = f"{tensor} became NaN or infinite on {name_ranks(ranks_of(struck))} {when}"
    if bad_losses:
        loss = bad_losses[blamed[0]]
        source = history.source(loss.stack)
        message += f"; the loss of {name_ranks(ranks_of(blamed))} was {loss.value}"
    message += at(source)
    if not first.has_lasted:
        message += ". The job went on with finite weights"
        outcome.notes.append(Note(kind="recovered", message=message, job=training.job, ranks=ranks_of(blamed)))
        return
    finding = Finding(kind=NON_FINITE.name, message=message, job=training.job, source=source, ranks=ranks_of(blamed))
    finding.nodes, finding.time = nodes_of(each.actor for each in blamed), first.trainee.time_of(look.step)
    finding.evidence = [f"{counted(len(look.non_finite), 'tensor')} of the model held such values"]
    earlier = [each.value for each in blamed[0].losses if each.step < look.step and each.value is not None][-5:]
    if earlier:
        finding.evidence.append(f"the last losses of {blamed[0].actor}: {', '.join(f'{each:.4g}' for each in earlier)}")
    finding.fix = (
        "look at that rank's batch for a NaN, an empty mean or a log of zero. If the losses grew first, lower the "
        "learning rate or clip the gradients. To skip such a step, skip it on every rank"
    )
    outcome.findings.append(finding)


def _bad_loss(trainee: Trainee, step: int) -> Loss | None:
    """The last, since a loss scaler skips earlier ones without counting a step."""
    return next((e for e in reversed(trainee.losses) if e.step == step and not math.isfinite(e.value or 0)), None)

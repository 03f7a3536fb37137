"""Says what differed between the ranks' step and one process's, when no cause could be shown."""

from __future__ import annotations

import math
from statistics import fmean

from distlab.checks.gradients.steps import Step
from distlab.protocol.gradients import StepSketch

_MOST_NAMED = 3


def what_differed(ranks: Step, one: Step, has_trials: bool) -> str:
    """`has_trials`: one process could be run on each rank's samples alone, if that was tried."""
    start = "one process could not be shown to repeat the ranks' step"
    if not one.first.is_served:
        return f"{start}: {_why_unserved(one.first)}"
    tolerance = max(ranks.tolerance, one.tolerance)
    names = ranks.gradient.differing(one.gradient, tolerance)
    some = f", in {', '.join(names)}" if 0 < len(names) <= _MOST_NAMED < len(ranks.sizes) else ""
    seen = f"given their batches, its gradient is {100 * ranks.gradient.distance(one.gradient):.3g}% off{some}"
    theirs, own = _loss_of(ranks), _loss_of(one)
    if theirs is None or own is None:
        why = "and the losses could not be read"
    elif math.isclose(theirs, own, rel_tol=tolerance / 10):
        why = f"although both have the loss {own:.4g}. Look for what changes gradients, such as a hook"
    else:
        why = (
            f"and its loss is {own:.6g} where theirs averages {theirs:.6g}. Look for a loss that depends on the rank, "
            "the world size, the step, other samples of the batch, or random numbers that are not torch's"
        )
    untried = "" if has_trials else ". It took no usable step on one rank's samples alone, which might have shown why"
    return f"{start}: {seen}, {why}{untried}"


def _why_unserved(sketch: StepSketch) -> str:
    if sketch.joining_error:
        return (
            f"making one batch of their samples raised {sketch.joining_error}. "
            "Let the loader's collate_fn pad samples of any length"
        )
    if sketch.has_sources is None:
        return "it was not given their samples, and trained on its own"
    if sketch.has_sources:
        return "it trained on its own samples, because the ranks drew too few batches, or at another pace than it does"
    return (
        "it trained on its own samples, because the lab found no loader or line that gives both it and every rank "
        "a batch for each step. Take each step's batch from a DataLoader, outside torch.inference_mode"
    )


def _loss_of(step: Step) -> float | None:
    """Summed over the backward passes, and averaged over the ranks."""
    if not all(each.losses and None not in each.losses for each in step.sketches):
        return None
    return fmean(sum(loss or 0.0 for loss in each.losses) for each in step.sketches)

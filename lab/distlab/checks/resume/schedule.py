"""Whether a restarted job keeps to its learning rates, and stops where the uninterrupted one did."""

from __future__ import annotations

import math
from itertools import groupby

from distlab.base.words import counted
from distlab.checks.resume.lives import Step
from distlab.checks.resume.passes import Passes
from distlab.checks.resume.state import Difference, Ranks, first_steps

_FIX = "save the scheduler's `state_dict()` after its step, and load it on every rank, after the scheduler is made"
_IN_THE_OPTIMIZER = "the rate is kept in the optimizer's `param_groups`, which loading a scheduler does not set"
_ONLY_THE_RATE = (
    f"the schedule goes on, but from the initial rate, because {_IN_THE_OPTIMIZER}: load the optimizer's state after "
    "the scheduler is made, or copy `scheduler.get_last_lr()` into the groups"
)
_BOTH = (
    f"the rate is back at its initial value, and {_IN_THE_OPTIMIZER}: restore those as well as the scheduler's state "
    "or the step that the rate follows, after any scheduler is made"
)


def have_one_rate(one: Step, other: Step) -> bool:
    own, others = one.held.rates, other.held.rates
    pairs = zip(own, others, strict=False)
    return len(own) == len(others) and all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-12) for pair in pairs)


def have_one_schedule(one: Step, other: Step) -> bool:
    """Whether their runs can be expected to have the same rates later on."""
    return have_one_rate(one, other) and (not one.held.is_adaptive or one.held.outcome == other.held.outcome)


def rate_difference(expected: Ranks, position: int, now: Ranks, shifts: range, whole: bool) -> Difference | None:
    """It is right if it agrees at any one of the `shifts`. Unless `whole`, only the first step counts."""
    found: dict[int, Difference] = {}
    for rank, steps in now.items():
        known = expected.get(rank, [])
        steps = steps if whole else steps[:1]
        places = {shift: _first_departure(known[position + shift :], steps) for shift in shifts}
        if None not in places.values() and (at := places[0]) is not None:
            was, got = _differing_rates(known[position + at], steps[at])
            text = f"the learning rate at step {position + at + 1} is {got} instead of {was}"
            cells = (f"{was} at step {position + at + 1}", got)
            found[rank] = Difference("learning-rate", text, _fix_for(known, steps, at), cells=cells)
    if first := next(iter(found.values()), None):
        first.ranks = list(found)
    return first


def _fix_for(known: list[Step], now: list[Step], departure: int) -> str:
    """A rate that is wrong at once was not restored. The later ones show whether the schedule was."""
    optimizer = now[departure].held.optimizer
    fresh, resumed = _course(known, optimizer), _course(now, optimizer)
    if departure >= len(first_steps(now)) or fresh[:1] != resumed[:1]:
        return _FIX
    starts_again = all(one == other for one, other in zip(fresh, resumed, strict=False))
    return _BOTH if starts_again or now[departure].held.is_adaptive else _ONLY_THE_RATE


def _course(steps: list[Step], optimizer: str) -> list[list[float]]:
    """The rates in turn, however long each lasts: a restart within an epoch cuts the first one short."""
    return [rates for rates, _ in groupby(each.held.rates for each in steps if each.held.optimizer == optimizer)]


def _first_departure(expected: list[Step], now: list[Step]) -> int | None:
    restored = len(first_steps(now))
    for at, (then, step) in enumerate(zip(expected, now, strict=False)):
        if then.held.optimizer != step.held.optimizer:
            return None
        if not have_one_rate(then, step):
            # A rate that follows a metric rightly differs once the weights do.
            has_diverged = at >= restored and expected[at - 1].held.outcome != now[at - 1].held.outcome
            return None if step.held.is_adaptive and has_diverged else at
    return None


def _differing_rates(then: Step, now: Step) -> tuple[str, str]:
    pairs = zip(then.held.rates, now.held.rates, strict=False)
    was, got = max(pairs, key=lambda pair: abs(pair[0] - pair[1]), default=(math.nan, math.nan))
    return f"{was:.6g}", f"{got:.6g}"


def length_difference(total: int, surplus: int, positions: list[int], passes: Passes) -> Difference | None:
    """A job may stop by the clock or by a metric, so only a surplus that a slip in counting explains is one."""
    position = positions[-1]
    within = position - passes.start_before(position)
    cells = counted(total, "step"), counted(total + surplus, "step")
    in_all = f"it takes {counted(total + surplus, 'step')} in all instead of {total}"
    if passes.length and abs(surplus) == passes.length:
        text = f"{in_all}, since it {'repeats' if surplus > 0 else 'skips'} an epoch"
        return Difference("data", text, "continue with the epoch after the one that was saved", cells=cells)
    if surplus in positions:
        fix = "save the step and the epoch, counted from the job's first start, and continue from them"
        return Difference("data", f"{in_all}, since it does not count {surplus} earlier ones", fix, cells=cells)
    if within and surplus == within:
        fix = "save the position in the data, and on resuming skip the batches that were used"
        return Difference("data", f"{in_all}, since it restarts the interrupted epoch", fix, cells=cells)
    if abs(surplus) == 1:
        return Difference("data", in_all, "continue with the step after the saved one", cells=cells)
    return None

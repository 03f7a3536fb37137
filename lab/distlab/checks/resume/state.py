"""Compares what ranks hold at their first step after a restart with what they held when they saved."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from distlab.base.words import counted
from distlab.checks.resume.lives import Step
from distlab.protocol.resume import WEIGHTS, Held, State

What = Literal["weights", "optimizer", "learning-rate", "data"]
Ranks = dict[int, list[Step]]
_CLOSE = 1e-7
_MOSTLY, _FEWEST_MOVES = 0.75, 2


@dataclass
class Difference:
    what: What
    text: str
    """A clause, such as "the optimizer's exp_avg is not restored"."""
    fix: str
    ranks: list[int] = field(default_factory=list)
    """Empty if it is about the whole job."""
    cells: tuple[str, str] = ("", "")
    """Uninterrupted, and resumed."""


def first_steps(steps: list[Step]) -> list[Held]:
    """Each optimizer's first, up to the second step of any. Later ones have been affected by the data."""
    firsts: dict[str, Held] = {}
    for step in steps:
        if step.held.optimizer in firsts:
            break
        firsts[step.held.optimizer] = step.held
    return list(firsts.values())


def states_at(past: list[Step], position: int, optimizer: str) -> list[State]:
    """A save lies between two steps, and a job may change its weights on either side of it."""
    own = [(at, each.held) for at, each in enumerate(past) if each.held.optimizer == optimizer]
    earlier, later = [each for at, each in own if at < position], [each for at, each in own if at >= position]
    if not later and any(one.after != other.before for one, other in pairwise(earlier)):
        return []
    return [*(each.before for each in later[:1]), *(each.after for each in earlier[-1:])]


def positions_with_weights(past: list[Step], now: list[Step]) -> set[int]:
    """The numbers of steps after which a rank held the weights that it has restarted with."""
    first = now[0].held
    weights, found = first.before[WEIGHTS], set[int]()
    own = [at for at, each in enumerate(past) if each.held.optimizer == first.optimizer]
    for previous, at, following in zip([-1, *own], own, [*own[1:], len(past)], strict=False):
        if past[at].held.before[WEIGHTS] == weights:
            found.update(range(previous + 1, at + 1))
        if past[at].held.after[WEIGHTS] == weights:
            found.update(range(at + 1, following + 1))
    return found


def _unrestored(then: list[State], now: State) -> dict[str, list[int]]:
    """By key: the places of the parameters whose measure is in none of the states."""
    wrong = {}
    for key in then[0] if then else ():
        size = len(then[0][key])
        columns = [each.get(key, [None] * size) for each in (now, *then)]
        rows = enumerate(zip(*columns, strict=False))
        if places := [at for at, (own, *olds) in rows if olds[0] is not None and own not in olds]:
            wrong[key] = places
    return wrong


def state_differences(past: Ranks, position: int, now: Ranks) -> Iterator[Difference]:
    wrong: dict[int, tuple[Held, dict[str, list[int]]]] = {}
    for rank, steps in now.items():
        # Under Join, a rank that ran out of data has taken fewer steps.
        for held in first_steps(steps) if len(past.get(rank, [])) >= position else ():
            if keys := _without_shared(held, _unrestored(states_at(past[rank], position, held.optimizer), held.before)):
                wrong.setdefault(rank, (held, keys))
    yield from _describe(wrong, position, len(now))


def _without_shared(held: Held, keys: dict[str, list[int]]) -> dict[str, list[int]]:
    return {key: places for key, places in keys.items() if key != WEIGHTS or not held.shares_parameters}


def _describe(wrong: dict[int, tuple[Held, dict[str, list[int]]]], position: int, world: int) -> Iterator[Difference]:
    if ranks := [rank for rank, (_, keys) in wrong.items() if WEIGHTS in keys]:
        held, keys = wrong[ranks[0]]
        places, count = keys[WEIGHTS], len(held.names)
        some = f"{held.names[places[0]]} is" if len(places) == 1 else f"{len(places)} of {count} parameters are"
        first = f", such as {held.names[places[0]]}" if 1 < len(places) < count else ""
        text = "the weights are not restored" if len(places) == count else f"{some} not restored{first}"
        fix = "load the weights on every rank, or before the model is wrapped in DDP"
        if len(ranks) == world:
            fix = "save the whole `state_dict()`, and load it with `strict=True` into the model that is trained"
        cells = f"those of step {position}", f"{counted(len(places), 'tensor')} of {count} differ"
        yield Difference("weights", text, fix, ranks, cells)
    if ranks := [rank for rank, (_, keys) in wrong.items() if keys.keys() - {WEIGHTS}]:
        held, keys = wrong[ranks[0]]
        is_empty, names = held.before.keys() == {WEIGHTS}, ", ".join(sorted(keys.keys() - {WEIGHTS}))
        text = f"{held.optimizer.partition('/')[0]}'s state ({names}) {'is empty' if is_empty else 'is not restored'}"
        fix = "save `optimizer.state_dict()` with the weights, and load it on every rank; if sharded, each rank's part"
        yield Difference(
            "optimizer", text, fix, ranks, (f"that of step {position}", "empty" if is_empty else "differs")
        )


def resized_differences(past: Ranks, position: int, now: Ranks) -> Iterator[Difference]:
    """Shards are cut elsewhere, so a tensor is right if its squares add up as before, over the ranks or on each."""
    wrong: dict[int, tuple[Held, dict[str, list[int]]]] = {}
    for held in first_steps(next(iter(now.values()))):
        news = [
            each.before for steps in now.values() for each in first_steps(steps) if each.optimizer == held.optimizer
        ]
        olds = [states_at(steps, position, held.optimizer) for steps in past.values()]
        if not all(olds):
            continue
        new, sides = _totals(news), [_totals([each[side] for each in olds]) for side in (0, -1)]
        keys: dict[str, list[int]] = {}
        for key, at in sides[0]:
            allowed = [each.get((key, at), 0.0) * factor for each in sides for factor in (1, len(now) / len(past))]
            if not any(math.isclose(new.get((key, at), 0.0), each, rel_tol=_CLOSE) for each in allowed):
                keys.setdefault(key, []).append(at)
        if not wrong and (keys := _without_shared(held, keys)):
            wrong = dict.fromkeys(now, (held, keys))
    yield from _describe(wrong, position, len(now))


def _totals(states: list[State]) -> dict[tuple[str, int], float]:
    totals: dict[tuple[str, int], float] = {}
    for state in states:
        for key, values in state.items():
            for at, value in enumerate(values):
                if value is not None:
                    totals[key, at] = totals.get((key, at), 0.0) + value
    return totals


def other_differences(past: Ranks, position: int, now: Ranks) -> Iterator[Difference]:
    """In what no optimizer holds."""
    ranks = [rank for rank in now if len(past.get(rank, [])) > position]
    if not ranks:
        return
    triples = [(past[rank][0].held, past[rank][position].held, now[rank][0].held) for rank in ranks]
    _, then, first = triples[0]
    # A buffer moves with each call and each rank's data, so only its return to the start proves anything.
    reset = [
        name
        for name in first.buffers
        if all(start.buffers.get(name) == new.buffers.get(name) != old.buffers.get(name) for start, old, new in triples)
    ]
    if reset:
        more = f" and {len(reset) - 1} more are" if reset[1:] else " is"
        fix = "save `model.state_dict()`, which has the buffers, and not only the parameters"
        yield Difference("weights", f"the buffer {reset[0]}{more} reset", fix, [], ("trained", "initial"))
    if then.loss_scale and first.loss_scale and then.loss_scale != first.loss_scale:
        cells = f"loss scale {then.loss_scale:g}", f"loss scale {first.loss_scale:g}"
        text = f"the loss scale is {first.loss_scale:g} instead of {then.loss_scale:g}"
        yield Difference("optimizer", text, "save and load the GradScaler's `state_dict()`", [], cells)
    if _has_lost_its_average(past[ranks[0]], position, now[ranks[0]]):
        text, fix = "the moving average of the weights is not restored", "save and load the moving average too"
        yield Difference("weights", text, fix, [], (f"the average of step {position}", "another average"))


def _has_lost_its_average(past: list[Step], position: int, now: list[Step]) -> bool:
    """An average that is updated after the save is a step behind, which no one would mend."""
    olds = [sums for each in _averages(past[position:]) for sums in [each[0][:2]]]
    if not olds:
        return False
    behind = [each[:2] for each in past[position - 1].held.followers]
    news = [each[0][:2] for each in _averages(now)]
    return bool(news) and not any(each in behind or each in olds for each in news)


def _averages(steps: list[Step]) -> list[list[Any]]:
    """The sums, step by step, of those copies that go part of the way to the weights."""
    found = []
    for series in zip(*(each.held.followers for each in steps[:50]), strict=False):
        moves = [(old, new) for old, new in pairwise(series) if old and new and old[:2] != new[:2]]
        if len(moves) >= _FEWEST_MOVES and sum(_is_averaged(*each) for each in moves) >= _MOSTLY * len(moves):
            found.append(list(series))
    return found


def _is_averaged(old: list[float], new: list[float]) -> bool:
    gaps = [(new[at] - old[at], new[at + 2] - old[at]) for at in (0, 1)]
    shares = [moved / gap for moved, gap in gaps if gap]
    return len(shares) == 2 and 0 < shares[0] < 0.999 and math.isclose(*shares, rel_tol=0.1)

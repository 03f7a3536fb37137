"""Correct code under which two ranks' loaders give the same samples."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence

from distlab.history.training.trainee import Input, Pass, Trainee

_LARGEST_SLICE = 0.6


def is_padding(one: Pass, other: Pass, own: Sequence[int], others: Sequence[int]) -> bool:
    """Samples given again at the end, so that all ranks have as many."""
    shared = set(own).intersection(others)
    if one.facts.drawing == "once":
        return one.facts.told_rank != other.facts.told_rank and shared <= {own[-1], others[-1]}
    is_told_apart = one.facts.told_rank != other.facts.told_rank or len(one.batch_ends) > 1
    return is_told_apart and shared <= {*own[one.last_batch_start :], *others[other.last_batch_start :]}


def is_repeated_on_purpose(one: Pass, other: Pass, is_lockstep: bool) -> bool:
    """Repeated augmentation gives an index to several ranks at one step, through a sampler made for it."""
    if not one.has_indices or one.facts.drawing != "unknown":
        return False
    if one.facts.told_rank is not None and one.facts.told_rank == other.facts.told_rank:
        return False
    if one.facts.repeats:
        return True
    if is_lockstep:
        is_a_share = one.facts.told_rank is not None or (one.is_finished and len(one.samples) < (one.facts.size or 0))
        # With more repeats than ranks, as for a group of answers to one prompt, all ranks get the same.
        is_in_groups = one.indices[::2] == one.indices[1::2]
        return is_a_share and (is_in_groups or one.samples != other.samples)
    places = {index: place for place, index in enumerate(other.indices)}
    gaps = [abs(places[index] - place) for place, index in enumerate(one.indices) if index in places]
    return bool(gaps) and sum(gap <= 1 for gap in gaps) >= 0.9 * len(gaps)


def take_their_own_slices(
    one: tuple[Trainee, Pass], other: tuple[Trainee, Pass], is_lockstep: bool, ranks: int
) -> bool:
    """All ranks draw one batch, and each gives the model some of its rows, or a part of each sequence."""
    of_pass = one[1]
    is_a_counter = of_pass.elements <= len(of_pass.samples)
    if not (is_lockstep or is_a_counter):
        return False
    own, others = _inputs_during(*one), _inputs_during(*other)
    if not own or not others:
        # The model is called within compiled code.
        return any(repr(a.value) != repr(b.value) for a, b in zip(one[0].losses[:1], other[0].losses, strict=False))
    rows = [row for each in own for row in each.rows]
    other_rows = [row for each in others for row in each.rows]
    if rows == other_rows[: len(rows)] or other_rows == rows[: len(other_rows)]:
        return False
    if is_a_counter:
        return set(rows) != set(other_rows)
    sizes, elements = Counter[str](), Counter[str]()
    for each in own:
        sizes[repr(each.stack)] += each.size
        elements[repr(each.stack)] += each.elements
    shares = (max(sizes.values()) / len(of_pass.samples), max(elements.values()) / of_pass.elements)
    return any(0.5 / ranks <= share <= _LARGEST_SLICE for share in shares)


def _inputs_during(trainee: Trainee, of_pass: Pass) -> list[Input]:
    inputs = trainee.trained_inputs
    start = bisect_left(inputs, of_pass.first_step, key=lambda each: each.step)
    return inputs[start : bisect_right(inputs, of_pass.last_step, key=lambda each: each.step)]

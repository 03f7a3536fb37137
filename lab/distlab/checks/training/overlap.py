"""Whether two sequences of samples have more in common than chance and equal rows explain."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile

from distlab.history.training.counting import are_disjoint

# Ranks that draw at random are taken for duplicates in one run of 2 to the power of this.
_SURPRISE_BITS = 13
_LOCKSTEP_BITS, _LOCKSTEP_SHARE = 15, 0.9
_FEWEST_DISTINCT_IN_LOCKSTEP = 4
_FEWEST_IN_LATE_LOCKSTEP = 48
_LABELS_COMPARED = 20_000
_LEAST_SHARE = 0.05
_FEWEST_IN_EQUAL_SETS = 8


def in_lockstep(one: Sequence[int], other: Sequence[int]) -> bool:
    """The same samples in the same order. Each counts for as much as it is rare, so a common row proves nothing."""
    if 2 * sum(map(operator.eq, one, other)) <= min(len(one), len(other)):
        return False
    pairs = list(zip(one, other, strict=False))
    if all(a == b for a, b in pairs) and len(set(pairs)) == len(pairs) >= _FEWEST_DISTINCT_IN_LOCKSTEP:
        return True
    counts = Counter(sample for pair in pairs for sample in pair)
    bits = [math.log2(2 * len(pairs) / min(counts[a], counts[b])) for a, b in pairs]
    matched = sum(each for each, (a, b) in zip(bits, pairs, strict=True) if a == b)
    return matched >= max(_LOCKSTEP_BITS, _LOCKSTEP_SHARE * sum(bits))


def fall_into_lockstep(one: Sequence[int], other: Sequence[int]) -> int | None:
    """The place from which they are the same to the end, as when each rank starts its data over from 0.

    Agents that have learnt one policy do that too, but meet few states.
    """
    start = end = min(len(one), len(other))
    while start and one[start - 1] == other[start - 1]:
        start -= 1
    first = one[start : min(end, start + _FEWEST_IN_LATE_LOCKSTEP)]
    return start if len(set(first)) == _FEWEST_IN_LATE_LOCKSTEP else None


def have_one_sequence_of_labels(one: Sequence[int], other: Sequence[int]) -> bool:
    """Augmentation leaves labels alone. Labels that are sorted or come in turn are alike in any two shards."""
    labels = one[: min(len(one), len(other), _LABELS_COMPARED)]
    if labels != other[: len(labels)] or any(labels[n:] == labels[:-n] for n in range(1, min(len(labels) // 2, 100))):
        return False
    firsts, pairs = Counter(labels[:-1]), Counter(pairwise(labels))
    bits = sum(count * math.log2(firsts[first] / count) for (first, _), count in pairs.items())
    return bits >= max(2 * _LOCKSTEP_BITS, len(labels) / 2)


def until_first_repeat(samples: Sequence[int]) -> list[int]:
    seen: set[int] = set()
    first = []
    for sample in takewhile(lambda each: each not in seen, samples):
        seen.add(sample)
        first.append(sample)
    return first


def overlap_beyond_chance(one: Sequence[int], other: Sequence[int], comparisons: int) -> bool:
    """Equal rows, and draws with replacement, meet within a rank as often as across two.

    So each sample that two ranks share before either has repeated one halves the odds that this is chance.
    """
    one, other = until_first_repeat(one), until_first_repeat(other)
    length = min(len(one), len(other))
    shared = len(set(one[:length]).intersection(other[:length]))
    if shared == length:
        return length >= _FEWEST_IN_EQUAL_SETS
    return shared >= max(_SURPRISE_BITS + comparisons.bit_length(), _LEAST_SHARE * length)


def overlap_in_streams(one: Sequence[int], other: Sequence[int], ranks: int) -> bool:
    """For what has no passes. Ranks that swap their shards between epochs share nothing at first."""
    if in_lockstep(one, other):
        return True
    if are_disjoint([one], [other]):
        return False
    first_share = math.ceil(min(len(until_first_repeat(each)) for each in (one, other)) / ranks)
    return not set(one[:first_share]).isdisjoint(other[:first_share]) and overlap_beyond_chance(one, other, ranks**2)

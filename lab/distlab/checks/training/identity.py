"""When a sample on one rank is a sample on another."""

from __future__ import annotations

from collections.abc import Sequence

from distlab.history.training.trainee import Pass

_MOSTLY = 0.95


def read_one_dataset(one: Sequence[Pass], other: Sequence[Pass]) -> bool:
    """Then an index stands for a sample, however it was augmented.

    Ranks that each load a shard use the same indices too, so what they got for an index must agree: the whole
    sample, or else labels that tell samples apart.
    """
    passes = [*one, *other]
    if not all(each.has_indices for each in passes) or len({each.facts.fingerprint for each in passes}) != 1:
        return False
    own, others = _by_index(one), _by_index(other)
    pairs = [(own[index], others[index]) for index in own.keys() & others.keys()]
    if sum(a[0] == b[0] for a, b in pairs) >= _MOSTLY * len(pairs):
        return True
    return sum(a[1] == b[1] for a, b in pairs) >= _MOSTLY * len(pairs) and len({a[1] for a, _ in pairs}) > 1


def _by_index(passes: Sequence[Pass]) -> dict[int, tuple[int, int]]:
    return {
        index: (sample, label)
        for each in passes
        for index, sample, label in zip(each.indices, each.samples, each.labels, strict=True)
    }

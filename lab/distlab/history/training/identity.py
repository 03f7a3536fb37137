"""When a sample on one rank is a sample on another."""

from __future__ import annotations

from collections.abc import Sequence

from distlab.history.training.counting import in_several
from distlab.history.training.trainee import Pass

_MOSTLY = 0.95


def read_one_dataset(one: Sequence[Pass], other: Sequence[Pass]) -> bool:
    """Then an index stands for a sample, however it was augmented.

    Ranks that each load a shard, or make their samples up, use the same indices too. So what they got for an index
    must agree, or the dataset must be one that looks its samples up.
    """
    passes = [*one, *other]
    if not all(each.has_indices for each in passes) or len({each.facts.fingerprint for each in passes}) != 1:
        return False
    common = set(in_several([each.indices for each in one], [each.indices for each in other]))
    own, others = _by_index(one, common), _by_index(other, common)
    pairs = [(own[index], others[index]) for index in sorted(common)]
    if sum(a[0] == b[0] for a, b in pairs) >= _MOSTLY * len(pairs):
        return True
    labels, looks_up = [a[1] for a, _ in pairs], all(each.facts.looks_samples_up for each in passes)
    if sum(a[1] == b[1] for a, b in pairs) >= _MOSTLY * len(pairs) and len(set(labels)) > 1:
        return looks_up or not _follow_the_index({index: own[index][1] for index in common})
    # Labels that are augmented too, as masks are, seldom repeat. Others show that the index decides nothing.
    says_nothing = not 1 < len(set(labels)) <= len(labels) / 2
    # So does a sample that turns up under another index.
    has_moved = not {a[0] for a, b in pairs if a[0] != b[0]}.isdisjoint(b[0] for _, b in pairs)
    return looks_up and says_nothing and not has_moved


def _follow_the_index(labels: dict[int, int]) -> bool:
    """As `index % classes` does."""
    classes = len(set(labels.values()))
    return classes < len(labels) and len({(index % classes, label) for index, label in labels.items()}) == classes


def _by_index(passes: Sequence[Pass], wanted: set[int]) -> dict[int, tuple[int, int]]:
    return {
        index: (sample, label)
        for each in passes
        for index, sample, label in zip(each.indices, each.samples, each.labels, strict=True)
        if index in wanted
    }

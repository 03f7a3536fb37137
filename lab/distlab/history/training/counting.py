"""Questions about long runs of digests or indices. A set of them all would take ten times their own room."""

from __future__ import annotations

import heapq
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

Pieces = Sequence[Sequence[int]]
"""The samples of several passes, say, taken as one sequence."""

_PART_SIZE = 8192
_PRIME = 2**31 - 1


def _in_parts(*streams: Pieces) -> Iterator[Sequence[Iterable[int]]]:
    """The streams a small part at a time. Equal values are in the same part."""
    pieces = [piece for stream in streams for piece in stream]
    count = sum(map(len, pieces)) // _PART_SIZE + 1
    if count == 1:
        yield [chain.from_iterable(stream) for stream in streams]
        return
    code = "q" if any(min(piece, default=0) < 0 for piece in pieces) else "Q"
    split = [[array(code) for _ in range(count)] for _ in streams]
    for stream, parts in zip(streams, split, strict=True):
        for value in chain.from_iterable(stream):
            parts[value * 48271 % _PRIME % count].append(value)  # Indices may all be multiples of `count`.
    yield from zip(*split, strict=True)


def count_different(pieces: Pieces) -> int:
    return sum(len(set(part)) for (part,) in _in_parts(pieces))


def in_order(pieces: Pieces) -> Iterator[int]:
    """The different values of some indices, from the lowest up."""
    parts = [array("q", sorted(set(part))) for (part,) in _in_parts(pieces)]
    return heapq.merge(*parts)


def repeated(pieces: Pieces) -> Iterator[int]:
    """Each value that comes more than once."""
    return (value for (part,) in _in_parts(pieces) for value, times in Counter(part).items() if times > 1)


def in_several(*streams: Pieces) -> Iterator[int]:
    """Each value that two streams or more have."""
    for parts in _in_parts(*streams):
        holders = Counter(chain.from_iterable(map(set, parts)))
        yield from (value for value, count in holders.items() if count > 1)


def are_disjoint(*streams: Pieces) -> bool:
    return next(in_several(*streams), None) is None

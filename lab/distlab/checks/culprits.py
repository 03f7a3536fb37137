"""Choosing and naming the ranks that a finding blames."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from distlab.history.roster import Actor

Key = TypeVar("Key")


def odd_ones(groups: Mapping[Key, list[int]]) -> list[int]:
    """The ranks outside the largest group, or all of them on a tie."""
    by_size = sorted(groups.values(), key=len, reverse=True)
    has_majority = len(by_size) > 1 and len(by_size[0]) > len(by_size[1])
    return sorted({rank for group in by_size[has_majority:] for rank in group})


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2", "ranks 0, 1, 3" or "ranks 0-62"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in runs)
    return f"rank {names}" if names.isdigit() else f"ranks {names}"


def ranks_of(actors: Iterable[Actor]) -> list[int]:
    return sorted({actor.rank for actor in actors if actor.rank is not None})


def nodes_of(actors: Iterable[Actor]) -> list[str]:
    return sorted({actor.node for actor in actors}, key=lambda node: (len(node), node))


def at(source: str | None) -> str:
    return f" at {source}" if source else ""

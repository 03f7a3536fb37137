"""Choosing and naming the ranks that a finding blames."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from distlab.history.roster import Actor

Key = TypeVar("Key")


def minority_ranks(groups: Mapping[Key, list[int]]) -> list[int]:
    """The ranks outside the largest group, or all of them on a tie."""
    by_size = sorted(groups.values(), key=len, reverse=True)
    has_majority = len(by_size) > 1 and len(by_size[0]) > len(by_size[1])
    return sorted({rank for group in by_size[has_majority:] for rank in group})


def ranks_of(actors: Iterable[Actor]) -> list[int]:
    return sorted({actor.rank for actor in actors if actor.rank is not None})


def nodes_of(actors: Iterable[Actor]) -> list[str]:
    return sorted({actor.node for actor in actors}, key=lambda node: (len(node), node))


def at(source: str | None) -> str:
    return f" at {source}" if source else ""


VERBS = {
    "overwrite": "wrote",
    "create": "created",
    "append": "appended to",
    "update": "wrote into",
    "rename": "renamed a file onto",
    "move": "moved away",
    "remove": "removed",
}

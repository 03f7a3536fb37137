"""Whom the page credits with an event: a rank across its attempts, or a node's launcher or workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from distlab.base.words import spans
from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.protocol.events import JobStarted, Stack

_ROLES = ("rank", "worker", "launcher")


class Lane(NamedTuple):
    name: str
    job: str
    node: str
    rank: int | None
    actor: Actor


def _key(actor: Actor) -> tuple[str, int, int, str]:
    # The length puts node10 after node9.
    place = (len(actor.node), actor.node) if actor.rank is None else (actor.rank, "")
    return actor.job, _ROLES.index(actor.role), *place


class Lanes:
    def __init__(self, history: History) -> None:
        self._history = history
        owners = {process: history.roster.actor(process) for process in history.roster.processes}
        planned = [
            Actor(event.job, node, "rank", rank)
            for event in history.of(JobStarted)
            for node, ranks in event.ranks.items()
            for rank in ranks
        ]
        actors = {_key(actor): actor for actor in (*planned, *owners.values())}
        self._several_jobs = len({actor.job for actor in actors.values()}) > 1
        self._places = {key: index for index, key in enumerate(sorted(actors))}
        self._lanes = [self._lane(actors[key]) for key in self._places]
        self._owners = {process: self._places[_key(actor)] for process, actor in owners.items()}
        self._sources: dict[tuple[object, ...], str | None] = {}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes)

    def of(self, process: str) -> int | None:
        """A process's lane, or None if the event that told of its start was lost."""
        return self._owners.get(process)

    def is_launchers(self, process: str) -> bool:
        return process in self._owners and self._lanes[self._owners[process]].actor.role == "launcher"

    def describe(self, processes: Iterable[str]) -> str:
        """The owners of some processes, as in "ranks 0-3, launcher node0"."""
        ranks: dict[str, list[int]] = {}
        others = []
        for index in sorted({self._owners.get(process, -1) for process in processes}):
            lane = self._lanes[index] if index >= 0 else None
            if lane and lane.rank is not None:
                ranks.setdefault(lane.job, []).append(lane.rank)
            else:
                others.append(lane.name if lane else "an unknown process")
        groups = [
            self._named(job, f"rank{'s' * (len(numbers) > 1)} {spans(numbers)}") for job, numbers in ranks.items()
        ]
        return ", ".join(groups + others)

    def source(self, stack: Stack) -> str | None:
        """`History.source`, remembered, since a long run repeats a few stacks many times."""
        key = tuple([(frame[0], frame[1]) for frame in stack])
        if key not in self._sources:
            self._sources[key] = self._history.source(stack)
        return self._sources[key]

    def _lane(self, actor: Actor) -> Lane:
        name = f"{actor.role} {actor.node if actor.rank is None else actor.rank}"
        return Lane(self._named(actor.job, name), actor.job, actor.node, actor.rank, actor)

    def _named(self, job: str, name: str) -> str:
        return f"{job} {name}" if self._several_jobs else name

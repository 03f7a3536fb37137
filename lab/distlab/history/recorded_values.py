"""The calls of `distlab.record` that count, in a job that may have been restarted."""

from __future__ import annotations

from collections import defaultdict

from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.protocol.events import Recorded


def was_restarted(history: History, job: str) -> bool:
    return any(history.roster.actor(process.id).attempt for process in history.roster.principals(job))


def recorded_by(history: History, name: str, job: str) -> list[tuple[Actor, Recorded]]:
    """The calls of `record` that count: what a later attempt did again replaces the earlier values."""
    calls = [(history.actor(event), event) for event in history.of(Recorded) if event.name == name]
    calls = [(actor, event) for actor, event in calls if actor.job == job]
    if not was_restarted(history, job):
        return calls
    newest: dict[tuple[int, int | None], list[tuple[Actor, Recorded]]] = defaultdict(list)
    for actor, event in calls:
        if not any(other == actor for other, _ in newest[actor.launch, event.step]):
            newest[actor.launch, event.step].append((actor, event))

    def is_replaced(actor: Actor, event: Recorded) -> bool:
        # A peer that outlived another's restart has an old attempt's number, and still counts.
        ended = history.roster.processes[event.process].ended
        return any(
            other.attempt > actor.attempt and (other.rank == actor.rank or ended <= again.time)
            for other, again in newest[actor.launch, event.step]
        )

    return [(actor, event) for actor, event in calls if not is_replaced(actor, event)]

"""The ranks that a trigger has to wait for."""

from __future__ import annotations

from distlab.history.history import History
from distlab.history.roster import Process


def present_ranks(history: History, job: str, coming: set[int]) -> dict[int, Process | None]:
    """The process that is each rank now, or None for one that is still to start. `coming` are such ranks."""
    roster = history.roster
    ranks = [(roster.actor(each.id), each) for each in roster.since_restart(job)]
    ranks = [(actor, each) for actor, each in ranks if actor.rank is not None]
    if any(each.role == "worker" for each in roster.since_restart(job)):
        # A driver only waits for its workers.
        ranks = [(actor, each) for actor, each in ranks if each.is_pooled and not each.exit]
    latest = max(((actor.launch, actor.attempt) for actor, _ in ranks), default=None)
    present: dict[int, Process | None] = dict.fromkeys(coming)
    lost: set[int] = set()
    for actor, process in ranks:
        is_latest = (actor.launch, actor.attempt) == latest
        if is_latest:
            world = process.joining.world if process.joining else process.identity and process.identity.world
            present |= {rank: None for rank in range(world or 0) if rank not in present}
        if actor.rank is not None and (is_latest or not process.exit):
            present[actor.rank] = process
            lost = lost | {actor.rank} if history.was_killed(process) else lost - {actor.rank}
    # A fault's victim owes nothing, unless it is to start again.
    return {rank: process for rank, process in present.items() if rank not in lost - coming}

"""Turns what the agents see of a job's processes into what each of its ranks is doing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.requests import Activity


@dataclass(frozen=True)
class RankState:
    doing: Literal["absent", "running", "blocked", "waiting", "finished"]
    """It is absent before it starts and after it fails, and waiting if it is blocked on another rank."""
    sent: int = 0
    """The bytes that it has sent to other ranks."""
    place: tuple[tuple[str, int], ...] = ()
    """The job's own lines on its stack, if it is blocked."""


def present_ranks(history: History, job: str, coming: set[int]) -> dict[int, Process | None]:
    """The process that is each rank now, or None for one that is still to start. `coming` are such ranks."""
    roster = history.roster
    ranks = [(roster.actor(each.id), each) for each in roster.principals(job)]
    ranks = [(actor, each) for actor, each in ranks if actor.rank is not None]
    if any(each.role == "worker" for each in roster.principals(job)):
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


def speaker_of(rank: Process, activities: list[Activity], history: History) -> str:
    """The process whose main thread stands for a rank: under a shell, the Python that it runs."""
    below = (each for each in activities if rank in history.roster.processes[each["process"]].lineage())
    return rank.id if rank.joining else next((each["process"] for each in below if each["is_probed"]), rank.id)


def rank_states(
    history: History, ranks: dict[int, Process | None], activities: list[Activity], in_collectives: set[str]
) -> dict[int, RankState]:
    owners = {each["process"]: history.roster.actor(each["process"]).rank for each in activities}
    ends = {(link["port"], link["peer_port"]): owners[each["process"]] for each in activities for link in each["links"]}
    sent, waiting = Counter[int | None](), set(in_collectives)
    for activity in activities:
        owner = owners[activity["process"]]
        for link in activity["links"]:
            if ends.get((link["peer_port"], link["port"])) not in (None, owner):
                sent[owner] += link["sent"]
                waiting.update([activity["process"]] if link["is_awaited"] else [])
    by_process = {each["process"]: each for each in activities}

    def state_of(rank: int, process: Process | None) -> RankState:
        if process is None or process.exit:
            return RankState("finished" if process and process.exit and process.exit.status == 0 else "absent")
        speaker = by_process.get(speaker_of(process, activities, history))
        if speaker and speaker["process"] in waiting:
            return RankState("waiting", sent[rank])
        if not speaker or not speaker["is_blocked"]:
            return RankState("running", sent[rank])
        place = tuple((frame[0], frame[1]) for frame in speaker["stack"] if history.is_user_code(frame[0]))
        return RankState("blocked", sent[rank], place)

    return {rank: state_of(rank, process) for rank, process in ranks.items()}

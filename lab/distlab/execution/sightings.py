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

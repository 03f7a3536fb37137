"""The state of every rank while a run goes on."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

from distlab.history.error_messages import LOST_PEER, without_own_words
from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.protocol import events

Tone = Literal["waiting", "busy", "good", "bad", "fault"]
_LIFE = frozenset({events.Identified, events.Joining, events.Joined, events.Raised, events.Exited})
_LOST_A_PEER = "lost a peer"
_ENDINGS = {
    "timeout": "ran out of time",
    "until": "reached its `until`",
    "stopped": "was stopped",
    "skipped": "was skipped",
}


@dataclass(slots=True)
class Row:
    job: str
    rank: int
    node: str
    state: str = "waiting"
    tone: Tone = "waiting"
    attempt: int = 0
    paused_by: int | None = None
    """The index of the fault that holds it."""
    last_line: str = ""
    """As the rank printed it: it is made printable only if it is shown."""

    @property
    def shown(self) -> tuple[str, Tone]:
        if self.paused_by is not None:
            return "paused", "fault"
        # A rank that joins no group has no other sign of life than its output.
        return ("running", "busy") if self.state == "starting" and self.last_line else (self.state, self.tone)


@dataclass(frozen=True, slots=True)
class News:
    text: str
    tone: Tone = "busy"


def exit_words(status: int | None) -> str:
    if status is None or status >= 0:
        return "exited" if status is None else f"exited {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


def run_news(event: events.Event) -> News | None:
    """What an event of a job or a fault is called."""
    if isinstance(event, events.JobStarted):
        return News(f"job {event.job} started on {', '.join(event.ranks) or 'the cluster'}")
    if isinstance(event, events.JobReady):
        return News(f"job {event.job} is ready")
    if isinstance(event, events.JobEnded):
        bad = event.has_failed
        return News(f"job {event.job} {_ENDINGS.get(event.how, event.how)}", "bad" if bad else "good")
    if isinstance(event, events.FaultFired):
        return News(f"fault {event.kind} ({event.target}): {event.effect}", "fault")
    if isinstance(event, events.FaultHealed):
        return News(f"fault {event.kind} healed: {event.effect}", "fault")
    return None


class Board:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, int], Row] = {}
        self.jobs: set[str] = set()
        self._owners: dict[str, Row] = {}

    def name(self, who: Actor | Row) -> str:
        """A short name, with the job only once there are several."""
        role = who.role if isinstance(who, Actor) else "rank"
        name = f"{role} {who.node if who.rank is None else who.rank}"
        return f"{who.job} {name}" if len(self.jobs) > 1 else name

    def add(self, event: events.Event, history: History) -> News | None:
        """Follows an event, and says what changed if anything did."""
        if isinstance(event, events.ProcessEvent):
            known = type(event) in _LIFE and event.process in history.roster.processes
            return self._follow_rank(event, history) if known else None
        if isinstance(event, events.JobStarted):
            self.jobs.add(event.job)
            for node, ranks in event.ranks.items():
                for rank in ranks:
                    self.rows.setdefault((event.job, rank), Row(event.job, rank, node))
        elif isinstance(event, events.FaultFired) and event.kind == "pause":
            for process in self._owners.keys() & event.processes:
                self._owners[process].paused_by = event.index
        elif isinstance(event, events.FaultHealed):
            for row in self.rows.values():
                row.paused_by = None if row.paused_by == event.index else row.paused_by
        return run_news(event)

    def printed(self, actor: Actor, lines: list[str]) -> None:
        if actor.rank is not None and (row := self.rows.get((actor.job, actor.rank))) and row.state != _LOST_A_PEER:
            row.last_line = next((line for line in reversed(lines) if line.strip()), row.last_line)

    def _follow_rank(self, event: events.ProcessEvent, history: History) -> News | None:
        if isinstance(event, events.Identified | events.Joining):
            actor = history.actor(event)
            if actor.rank is None:
                return None
            owned = self.rows.setdefault((actor.job, actor.rank), Row(actor.job, actor.rank, actor.node))
            owned.node, owned.attempt = actor.node, actor.attempt
            self._owners[event.process] = owned
        # The death of a rank's shell or DataLoader worker is not the rank's.
        row = self._owners.get(event.process)
        if row is None or history.actor(event).attempt < row.attempt:
            return None
        state = _next_state(row, event, history)
        if state is None or state[0] == row.state:
            return None
        row.state, row.tone = (_LOST_A_PEER, "waiting") if self._is_a_victim(row, event, history) else state
        row.paused_by = None
        again = f", attempt {row.attempt + 1}" if row.attempt else ""
        return News(f"{self.name(row)} ({row.node}{again}): {row.state}", row.tone)

    def _is_a_victim(self, row: Row, event: events.ProcessEvent, history: History) -> bool:
        """Whether it raised an error about a lost peer, after another rank had failed."""
        if not (isinstance(event, events.Raised) and any(map(LOST_PEER.search, without_own_words(history, event)))):
            return False
        peers = (each for each in self.rows.values() if (each.job, each.attempt) == (row.job, row.attempt))
        return any(each.tone in ("bad", "fault") for each in peers)


def _next_state(row: Row, event: events.ProcessEvent, history: History) -> tuple[str, Tone] | None:
    if isinstance(event, events.Identified):
        return "starting", "waiting"
    if isinstance(event, events.Joining):
        return "joining", "waiting"
    if isinstance(event, events.Joined):
        return "running", "busy"
    if row.tone == "bad" or row.state == _LOST_A_PEER:
        return None
    if isinstance(event, events.Raised) and event.fatal:
        return f"raised {event.type}", "bad"
    if isinstance(event, events.Exited):
        ending = history.ending(row.job)
        if event.status != 0 and (event.signalled_by or (ending and ending.time <= event.time)):
            return ("killed", "fault") if event.status == -signal.SIGKILL else ("stopped", "waiting")
        return exit_words(event.status), "good" if not event.status else "bad"
    return None

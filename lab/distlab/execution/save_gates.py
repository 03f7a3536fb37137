"""The trigger `writing`. A rank is held in its save until the others stand still and the lab has acted."""

from __future__ import annotations

import math

from distlab.base.paths import compile_pattern
from distlab.execution.context import RunContext
from distlab.execution.present_ranks import present_ranks
from distlab.execution.sightings import RankState, rank_states
from distlab.protocol.events import Event, SaveHeld
from distlab.protocol.reports import Waiting
from distlab.protocol.requests import HoldSaves, LookAtJob, Poll, ReleaseSaves
from distlab.scenario.model.faults import Trigger

_LOOK_EVERY_S = 0.05
# A rank that waits for a peer has done all that it can. One that sleeps may only be between two steps.
_STILL_FOR_S = {"waiting": 0.1, "blocked": 1.5, "finished": 0.0}


class SaveGate:
    def __init__(self, number: int, job: str, trigger: Trigger, context: RunContext) -> None:
        self._number, self.job, self._context = number, job, context
        self._recorder, self._nodes = context.recorder, context.cluster.plan.nodes
        self.held: list[SaveHeld] = []
        self.is_open = self.is_reached = False
        self._looked_at = -math.inf
        self._states: dict[int, tuple[RankState, float]] = {}
        """What each rank does, and since when."""
        self._tokens: dict[str, str | None] = {}
        self._in_collectives: set[str] = set()
        self._recorder.on_event.append(self._on_event)
        self._recorder.on_waiting.append(self._on_waiting)
        run = self._recorder.history.run
        paths = compile_pattern(str(trigger.writing), run.project, run.home).pattern
        request = HoldSaves(
            watch=number, job=job, rank=trigger.rank, paths=paths, count=trigger.count, part=trigger.part
        )
        for node in self._nodes:
            context.connection.tell(node, request)

    def open(self) -> None:
        for node in () if self.is_open else self._nodes:
            self._context.connection.tell(node, ReleaseSaves(watch=self._number))
        self.is_open, self.is_reached = True, False

    def _on_event(self, event: Event) -> None:
        if isinstance(event, SaveHeld) and event.watch == self._number:
            self.held.append(event)

    def _on_waiting(self, report: Waiting) -> None:
        is_same = report.token is not None and self._tokens.get(report.process) == report.token
        (self._in_collectives.add if is_same else self._in_collectives.discard)(report.process)
        self._tokens[report.process] = report.token

    def advance(self, coming: set[int]) -> None:
        """Waits for the other ranks, so that what they have saved by then does not depend on their speed."""
        history, connection, now = self._recorder.history, self._context.connection, self._recorder.now()
        self.held = [each for each in self.held if not history.roster.processes[each.process].exit]
        self.is_reached &= bool(self.held)
        if self.is_open or self.is_reached or not self.held or now - self._looked_at < _LOOK_EVERY_S:
            return
        self._looked_at = now
        replies = connection.ask_all(self._nodes, LookAtJob(job=self.job))
        activities = [each for reply in replies.values() for each in reply.processes]
        states = rank_states(history, present_ranks(history, self.job, coming), activities, self._in_collectives)
        for rank, state in states.items():
            if rank not in self._states or self._states[rank][0] != state:
                self._states[rank] = state, now
        stopped = {history.actor(each).rank for each in self.held if each.is_main_thread}
        moving = [
            rank
            for rank, state in states.items()
            if rank not in stopped and now - self._states[rank][1] < _STILL_FOR_S.get(state.doing, math.inf)
        ]
        self.is_reached = not moving or now - self.held[0].time > self._context.patience_s
        for node in () if self.is_reached else self._nodes:
            connection.tell(node, Poll(job=self.job))

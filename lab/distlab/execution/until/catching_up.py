"""Tells which ranks have yet to get as far as the one that set `until` off.

Most jobs print on some ranks only, so a silent rank has to show in another way where it is.
"""

from __future__ import annotations

from collections import Counter

from distlab.base.wording import wording_of
from distlab.execution.sightings import RankState

# A rank's first sends after the line may be the tail of a collective from before it.
_SENDS_IN_STEP = 3
_STEADY_WAIT_S = 0.25
# Ranks that do not wait for each other get this long to make up a small lag, or to miss one that has left.
_HEAD_START_S = 2.0
_PLACES_KEPT_S = 1.0
# A rank that has left out so many lines in a row no longer prints them.
_LINES_LEFT_OUT = 3
_MAX_WORDINGS = 10_000


class CatchingUp:
    def __init__(self, is_a_point_in_the_job: bool = True) -> None:
        self.arrived: set[int] = set()
        """The ranks that printed the line, or wrote the file, themselves."""
        self.progressed_at = 0.0
        """When the first rank arrived, or since then a rank behind it printed a line on the way."""
        self._head_start_s = _HEAD_START_S if is_a_point_in_the_job else 0
        self._began_at: float | None = None
        self._lines: dict[str, Counter[int]] = {}
        self._lead: int | None = None
        self._goal = ("", 0)
        """The line's wording, and how many such lines the leading rank had printed by then."""
        self._lead_was_at: dict[int, int] = {}
        """The leading rank's count of them when each other rank last printed one."""
        self._states: dict[int, RankState] = {}
        self._still_since: dict[int, float] = {}
        self._sends = Counter[int]()
        self._places: dict[tuple[str, object], float] = {}
        """Where the ranks that arrived have been since, and when last."""

    def printed(self, rank: int, line: str, now: float) -> None:
        wording = wording_of(line)
        counts = self._lines[wording] = self._lines.pop(wording, Counter())
        counts[rank] += 1
        if len(self._lines) > _MAX_WORDINGS:
            del self._lines[next(iter(self._lines))]
        if self._lead is not None and wording == self._goal[0] and self._owes_lines(rank):
            self.progressed_at, self._lead_was_at[rank] = now, counts[self._lead]

    def begin(self, now: float, rank: int | None = None, line: str | None = None) -> None:
        self._began_at = self.progressed_at = now
        if rank is not None and line is not None:
            wording = wording_of(line)
            self._lead, self._goal = rank, (wording, self._lines.get(wording, Counter())[rank])

    def behind(self, states: dict[int, RankState], now: float) -> list[int]:
        """Takes in one more look at the ranks."""
        for rank, state in states.items():
            before = self._states.get(rank)
            self._sends[rank] += bool(before and state.sent > before.sent)
            if state != before:
                self._still_since[rank] = now
            if rank in self.arrived:
                self._places[state.doing, state.place] = now
        self._states = states
        return sorted(rank for rank in states if not self._is_as_far(rank, now))

    def _owes_lines(self, rank: int) -> bool:
        wording, goal = self._goal
        return rank not in self.arrived and 0 < self._lines.get(wording, Counter())[rank] < goal

    def _is_as_far(self, rank: int, now: float) -> bool:
        state = self._states[rank]
        if rank in self.arrived or state.doing == "absent":
            return rank in self.arrived
        is_in_step = self._sends[rank] >= _SENDS_IN_STEP
        if self._lead is not None and self._owes_lines(rank):
            wording, goal = self._goal
            left_out = self._lines[wording][self._lead] - self._lead_was_at.get(rank, goal)
            return is_in_step and left_out >= _LINES_LEFT_OUT
        if is_in_step:
            return True
        if state.doing == "waiting":
            # It has done all that it can. If every rank waits, though, they are stuck or about to go on.
            is_anyone_active = any(each.doing in ("running", "blocked") for each in self._states.values())
            return is_anyone_active and now - self._still_since[rank] >= _STEADY_WAIT_S
        if now - (self._began_at or 0) < self._head_start_s:
            return False
        if state.doing == "finished":
            return True
        if self.arrived & self._states.keys():
            seen_at = self._places.get((state.doing, state.place))
            return seen_at is not None and now - seen_at <= _PLACES_KEPT_S
        # With no rank to measure it by, it is behind only if it keeps others waiting.
        return not any(each.doing == "waiting" for each in self._states.values())

"""Decides when each of a run's other runs may start, so that they share the machine and do not crowd it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from distlab.base.errors import LabError
from distlab.history.history import History
from distlab.history.runs import Run
from distlab.lab import capacity
from distlab.lab.admission import FurtherPlaces, Need
from distlab.lab.options import RunOptions
from distlab.protocol.events import FaultMissed, JobEnded, Preempted, Remark, Spawned, UntilReached
from distlab.scenario.model.scenario import Scenario

# A short warm run spends much of its time asleep, so while cores are idle this many times the usual ranks may start.
_OVERCOMMITMENT = 6
_SHORT_SHARE_OF_LIMITS = 1 / 40
# Of the usual ranks, so many may want a core. With fewer a core goes idle before the next run has started.
_IDLE_SHARE = 0.75
_LOOK_EVERY_S, _LOOKS = 0.01, 3
# `cluster_tasks` is the least that a cluster has.
_TASKS_TO_PLAN_WITH = 1 / 4


class Crowded(BaseException):
    """Ends a run that the load of others may have spoiled. It is thrown away, and made again alone."""


@dataclass(eq=False)
class Turn:
    """One run's wait for room, and then its stay."""

    scenario: Scenario
    length: int = 1
    is_alone: bool = False
    is_awaited: bool = False
    """The lab can get no further without it. The others are only foreseen."""
    had_company: bool = False
    was_overcommitted: bool = False
    _leave: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def ending_with(self, history: History) -> Iterator[None]:
        """Around the life of its cluster. Raises Crowded unless what happened there can be trusted."""
        try:
            with self._leave:
                yield
        except (LabError, OSError):
            if self.had_company:
                raise Crowded from None
            raise
        # A job has time limits of its own. A hang needs no second look, since load cannot cause one.
        has_failed = any(each.how == "failed" for each in history.of(JobEnded))
        if (self.had_company and _has_met_a_time_limit(history)) or (self.was_overcommitted and has_failed):
            raise Crowded


def _has_met_a_time_limit(history: History) -> bool:
    return (
        any(each.how == "timeout" for each in history.of(JobEnded))
        or any(each.behind for each in history.of(UntilReached))
        or any(each.outlasted for each in history.of(Preempted))
        or bool(history.of(FaultMissed))
    )


class Room:
    """Runs start in turn. One at a time takes the place of the `first` run, which has ended, and others join it."""

    def __init__(self, first: Run, memory: capacity.MemoryGauge, options: RunOptions, budget_s: float) -> None:
        self._first, self._memory, self._caller = first, memory, options.caller
        self._runtime = first.history.run.runtime
        self._most_ranks = capacity.rank_limit(options.caller)
        self._may_overcommit = capacity.may_overcommit(options.caller) and _is_light(first, budget_s)
        self._places = FurtherPlaces(options.caller, self._need(first.scenario))
        self._changed = threading.Condition()
        self._waiting: list[Turn] = []
        self._staying: list[Turn] = []
        self._in_first_place: Turn | None = None
        self._runnable: list[int] = []
        """The machine's runnable threads, at each look since a run last started."""
        self._looked_at = 0.0

    @property
    def is_for_several(self) -> bool:
        """If not, a run that starts ahead of its turn only takes the budget from one that matters more."""
        fits_twice = 2 * capacity.ranks_at_once(self._first.scenario) <= self._most_ranks
        return (fits_twice or self._may_overcommit) and self._first.history.run.gpus != "real"

    @contextlib.contextmanager
    def taking(self, turn: Turn, require_wanted: Callable[[], None]) -> Iterator[None]:
        """Waits until the run may start, unless `require_wanted` raises meanwhile."""
        turn.is_alone |= self._may_get_gpus(turn.scenario)
        with turn._leave:
            with self._changed:
                self._waiting.append(turn)
                try:
                    require_wanted()
                    while not (self._is_next(turn) and self._enter(turn)):
                        self._changed.wait(_LOOK_EVERY_S if self._is_next(turn) else 5 * _LOOK_EVERY_S)
                        require_wanted()
                finally:
                    self._waiting.remove(turn)
                    self._changed.notify_all()
            yield

    def _is_next(self, turn: Turn) -> bool:
        return turn is max(self._waiting, key=lambda each: self.urgency(each.length, each.is_awaited))

    def urgency(self, length: int, is_awaited: bool) -> float:
        """Light runs all fit in the budget, so the longest start first, and their waits pass while others work."""
        return length + is_awaited / 2 if self._may_overcommit else is_awaited

    def _may_get_gpus(self, scenario: Scenario) -> bool:
        """Two clusters would be dealt the same cards. A smaller one may find those that were too few for the first."""
        if scenario.cluster.gpus != "auto":
            return isinstance(scenario.cluster.gpus, int) and scenario.cluster.gpus > 0
        first = self._first
        is_smaller = capacity.ranks_at_once(scenario) < capacity.ranks_at_once(first.scenario)
        has_some = any(each.kind == "gpus" for each in first.history.of(Remark))
        return first.history.run.gpus == "real" or first.scenario.cluster.gpus != "auto" or (has_some and is_smaller)

    def _need(self, scenario: Scenario) -> Need:
        planned = capacity.cluster_bytes(scenario, self._caller, self._runtime)
        return Need(capacity.ranks_at_once(scenario), max(planned, self._memory.peak_bytes))

    def _enter(self, turn: Turn) -> bool:
        together = [*self._staying, turn]
        is_over = sum(capacity.ranks_at_once(each.scenario) for each in together) > self._most_ranks
        if self._staying and not self._fit(together, is_over):
            return False
        if self._in_first_place is None:
            self._in_first_place = turn
        elif place := self._places.take(self._need(turn.scenario), self._most_ranks, self._most_bytes()):
            turn._leave.callback(place.close)
        else:
            return False
        for each in together if self._staying else ():
            each.had_company = True
            each.was_overcommitted |= is_over
        self._staying, self._runnable = together, []
        turn._leave.callback(self._leave, turn)
        return True

    def _leave(self, turn: Turn) -> None:
        with self._changed:
            self._staying.remove(turn)
            self._in_first_place = None if self._in_first_place is turn else self._in_first_place
            self._changed.notify_all()

    def _fit(self, together: list[Turn], is_over: bool) -> bool:
        scenarios = [each.scenario for each in together]
        if any(each.is_alone for each in together):
            return False
        if is_over and not (self._may_overcommit and all(each.warm for each in scenarios) and self._has_idle_cores()):
            return False
        needs = [self._need(each) for each in scenarios]
        tasks = capacity.task_limit(self._first.scenario, self._caller, self._runtime)
        return (
            sum(each.ranks for each in needs) <= self._most_ranks * _OVERCOMMITMENT
            and sum(each.memory_bytes for each in needs) <= min(self._most_bytes(), self._memory.bytes_to_plan_with)
            and (not tasks or sum(map(capacity.cluster_tasks, scenarios)) <= tasks.tasks * _TASKS_TO_PLAN_WITH)
        )

    def _most_bytes(self) -> float:
        limit = capacity.memory_limit(self._first.scenario, self._caller, self._runtime)
        return limit.bytes_to_plan_with if limit else float("inf")

    def _has_idle_cores(self) -> bool:
        if time.monotonic() - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at, self._runnable = time.monotonic(), [*self._runnable, capacity.runnable()][-_LOOKS:]
        return len(self._runnable) == _LOOKS and sum(self._runnable) / _LOOKS <= self._most_ranks * _IDLE_SHARE


def _is_light(first: Run, budget_s: float) -> bool:
    """Whether its ranks are forks that all clusters share the imports of, and end far within their limits."""
    history = first.history
    if not history.run.warm or history.run.runtime != "namespaces" or not history.of(JobEnded):
        return False
    if any(each.kind == "cold-start" for each in history.of(Remark)) or not history.of(Spawned):
        return False
    took_s = history.of(JobEnded)[-1].time - history.of(Spawned)[0].time
    return took_s < min(first.scenario.timeout, budget_s) * _SHORT_SHARE_OF_LIMITS

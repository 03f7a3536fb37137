"""The runs that one run makes in folders of its own.

Their owner takes them one after another, as if each were made only then, so its result does not depend on which ends
first. Meanwhile those that it is expected to take are made ahead. Any that it never takes leave nothing behind.
"""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distlab.base.interrupts import uninterrupted
from distlab.checks.planning import active_checks
from distlab.history.runs import Runs
from distlab.lab.budget import Budget
from distlab.lab.room import Crowded, Room, Turn
from distlab.scenario.model.conditions import LateNode, SlowDisk
from distlab.scenario.model.scenario import Scenario

# A signal may reach another thread, and then wakes no one.
_WAKE_EVERY_S = 0.05


class Dropped(BaseException):
    """Ends a run that no one wants any more."""


@dataclass(frozen=True)
class Order:
    scenario: Scenario
    budget: Budget
    is_a_trial: bool = False
    """A trial is judged as a run in its own right, so its checks get their variants."""

    @property
    def length(self) -> int:
        """Roughly how long it takes, with the runs that may have to follow it, in lives of the job."""
        scenario = self.scenario
        has_experiments = self.is_a_trial and any(each.check.is_audited for each in active_checks(scenario))
        following = 3 if has_experiments else 0 if self.is_a_trial else 2
        waits = 6 * len(scenario.cluster.conditions_of(LateNode)) + len(scenario.cluster.conditions_of(SlowDisk))
        return 1 + len(scenario.faults) + waits + following


@dataclass(eq=False)
class Making:
    """One run, on a thread of its own."""

    name: str
    order: Order
    room: Room
    turn: Turn
    news: deque[str] = field(default_factory=deque)
    """What it has to tell the user, who hears it once the run is awaited."""
    is_dropped: bool = False
    outcome: Runs | BaseException | None = None

    def require_wanted(self) -> None:
        if self.is_dropped:
            raise Dropped
        self.order.budget.require_some()


class OtherRuns:
    """For one thread, which closes it."""

    def __init__(
        self,
        folder: Path,
        room: Room,
        make: Callable[[Making], Runs],
        expected: Callable[[], Mapping[str, Order]],
        on_tick: Callable[[], None],
    ) -> None:
        """`expected` is asked again whenever a run has ended. `on_tick` may raise, to end a wait."""
        self._folder, self._room, self._make, self._expected, self._on_tick = folder, room, make, expected, on_tick
        self.looks_ahead = room.is_for_several
        self._makings: dict[str, Making] = {}
        self._taken: set[str] = set()
        self._has_ended = threading.Event()

    def made(self, name: str, order: Order) -> Runs | None:
        making = self._makings.get(name)
        return making.outcome if making and isinstance(making.outcome, Runs) and making.order == order else None

    def take(self, name: str, order: Order, tell: Callable[[str], None]) -> Runs:
        """Raises whatever ended the run early, such as OutOfBudget, and then nothing of it is kept."""
        self._look_ahead({name: order})
        while True:
            making = self._makings[name]
            making.turn.is_awaited, outcome = True, making.outcome
            while making.news:
                tell(f"{name}: {making.news.popleft()}")
            if isinstance(outcome, Runs):
                self._taken.add(name)
                return outcome
            if isinstance(outcome, Crowded):
                self._start(name, order, is_alone=True)
            elif outcome is not None:
                raise outcome
            elif self._has_ended.wait(_WAKE_EVERY_S):
                self._has_ended.clear()
                self._look_ahead({name: order})
            self._on_tick()

    def close(self) -> None:
        """Returns only when no run is under way."""
        while untaken := [name for name in self._makings if name not in self._taken]:
            with contextlib.suppress(KeyboardInterrupt):
                self._drop(untaken)

    def _look_ahead(self, awaited: dict[str, Order]) -> None:
        expected = {**(self._expected() if self.looks_ahead else {}), **awaited}
        untaken = (each for each in self._makings.values() if each.name not in self._taken)
        self._drop([each.name for each in untaken if expected.get(each.name) != each.order])
        new = [name for name in expected if name not in self._makings]
        for name in sorted(new, key=lambda each: -self._room.urgency(expected[each].length, each in awaited)):
            self._start(name, expected[name])

    def _start(self, name: str, order: Order, is_alone: bool = False) -> None:
        making = Making(name, order, self._room, Turn(order.scenario, order.length, is_alone))
        # Ctrl-C between the two would leave a run that `close` does not know, or waits for in vain.
        with uninterrupted():
            threading.Thread(target=self._work, args=(making,), daemon=True).start()
            self._makings[name] = making

    def _drop(self, names: list[str]) -> None:
        for name in names:
            self._makings[name].is_dropped = True
        for name in names:
            while self._makings[name].outcome is None:
                time.sleep(_WAKE_EVERY_S / 10)
            shutil.rmtree(self._folder / name, ignore_errors=True)
            del self._makings[name]

    def _work(self, making: Making) -> None:
        try:
            with self._room.taking(making.turn, making.require_wanted):
                making.outcome = self._make(making)
        except BaseException as error:
            shutil.rmtree(self._folder / making.name, ignore_errors=True)
            making.outcome = error
        self._has_ended.set()

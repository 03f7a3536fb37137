"""Several runs under one verdict: a matrix's cells, or repeats, one after another or side by side."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from distlab.history.progress import Progress
from distlab.history.result import CheckResult, Result, worst
from distlab.lab.admission import admit
from distlab.lab.options import RunOptions
from distlab.scenario.matrix import Cell
from distlab.scenario.model.scenario import Scenario


@dataclass(frozen=True)
class PlannedRun:
    name: str
    scenario: Scenario
    seed: int


def new_seed() -> int:
    return secrets.randbelow(1_000_000)


def plan_runs(cells: list[Cell], repeat: int, seed: int | None) -> list[PlannedRun]:
    """The cells of one round share a seed. Each round has a new one, unless the caller fixed it."""
    planned = []
    for number in range(1, repeat + 1):
        suffix = f"repeat-{number:0{len(str(repeat))}}" if repeat > 1 else ""
        own_seed = new_seed() if seed is None else seed
        planned += [PlannedRun("_".join(filter(None, (cell.name, suffix))), cell.scenario, own_seed) for cell in cells]
    return planned


def combine(results: list[Result], planned: int = 0, own_checks: Iterable[CheckResult] = ()) -> Result:
    """The worst of several runs. It is no pass if fewer took place than were planned."""
    checks = list(own_checks)
    if len(results) < planned:
        reason = f"{planned - len(results)} of the {planned} runs never started"
        checks.append(CheckResult(name="run", verdict="unknown", reason=reason, reason_codes=["never-started"]))
    verdict = worst([*(each.verdict for each in results), *(each.verdict for each in checks)])
    result = Result(verdict=verdict, cells=results, checks=checks, interrupted=any(r.interrupted for r in results))
    if results:
        first, seconds = results[0], [each.seconds for each in results if each.seconds is not None]
        result.runtime, result.warm, result.gpus = first.runtime, first.warm, first.gpus
        result.seed = first.seed if all(each.seed == first.seed for each in results) else None
        result.seconds = round(sum(seconds), 3) if seconds else None
    return result


class Batch:
    def __init__(self, planned: list[PlannedRun], options: RunOptions) -> None:
        self._planned = planned
        self._options = options
        self._progress = options.progress
        self._waiting = deque(planned)
        self._results: dict[str, Result] = {}
        self._changed = threading.Condition()
        self._under_way = 0
        self._error: BaseException | None = None
        self.stop = options.stop or threading.Event()
        """Once set, no run starts, and those under way end as interrupted."""

    @property
    def results(self) -> list[Result]:
        return [self._results[each.name] for each in self._planned if each.name in self._results]

    def run(self, perform: Callable[[PlannedRun, Progress], Result], at_once: int | None) -> None:
        """Returns or raises only when no run is under way. With `at_once`, each waits for room on the machine."""
        if at_once is None:
            while self._waiting and not self.stop.is_set():
                self._perform(perform, planned := self._waiting.popleft(), self._view_of(planned))
            return
        # Daemons, because one that still waits for room has nothing to undo, and must not hold up Ctrl-C.
        try:
            for _ in range(min(at_once, len(self._planned))):
                threading.Thread(target=self._work, args=(perform,), daemon=True).start()
            self._wait_until(lambda: self.stop.is_set() or len(self._results) == len(self._planned))
        finally:
            self.stop.set()
            while self._under_way:
                with contextlib.suppress(KeyboardInterrupt):
                    self._wait_until(lambda: not self._under_way)
        if self._error:
            raise self._error

    def _wait_until(self, is_over: Callable[[], bool]) -> None:
        with self._changed:
            # A signal may reach another thread, and then wakes no one.
            while not is_over():
                self._changed.wait(0.2)

    def _view_of(self, planned: PlannedRun) -> Progress:
        return self._progress.part(planned.name, len(self._planned))

    def _perform(self, perform: Callable[[PlannedRun, Progress], Result], planned: PlannedRun, view: Progress) -> None:
        result = self._results[planned.name] = perform(planned, view)
        self._progress.part_ended(planned.name, result)
        if result.interrupted:
            self.stop.set()

    def _work(self, perform: Callable[[PlannedRun, Progress], Result]) -> None:
        try:
            while planned := self._take():
                view = self._view_of(planned)
                with admit(planned.scenario, self._options.caller, self._options.runtime, view.stage):
                    self._count(+1)
                    try:
                        if not self.stop.is_set():
                            self._perform(perform, planned, view)
                    finally:
                        self._count(-1)
        except BaseException as error:
            self._error = self._error or error
            self.stop.set()

    def _take(self) -> PlannedRun | None:
        with self._changed:
            return self._waiting.popleft() if self._waiting and not self.stop.is_set() else None

    def _count(self, change: int) -> None:
        with self._changed:
            self._under_way += change
            self._changed.notify_all()

"""Progress as plain lines, for a pipe, a file or a CI log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distlab.base.words import counted, name_ranks
from distlab.history.history import History
from distlab.history.progress import Progress
from distlab.history.result import Result
from distlab.history.roster import Actor
from distlab.protocol.events import Event, Identified, JobEnded
from distlab.report.board import Board
from distlab.report.text import for_log, output_line
from distlab.report.wording import brief_gist

if TYPE_CHECKING:
    from rich.console import Console

    from distlab.report.terminal.aftermath import Aftermath

BURST_LINES = 40
LINES_PER_SECOND = 5
LINES_PER_RANK = 200
LINES_PER_RUN = 2000
_LINE_LENGTH = 500
_VERBOSE_LINE_LENGTH = 100_000


@dataclass(slots=True)
class _Allowance:
    checked_at: float
    lines: float = BURST_LINES
    shown: int = 0
    was_cut: bool = False


class PlainProgress(Progress):
    def __init__(
        self,
        console: Console | None,
        *,
        verbose: bool = False,
        prefix: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """With no console, the lines go to standard output."""
        self._console = console
        self._verbose = verbose
        self._prefix = f"{prefix.rstrip()} " if prefix else ""
        self._clock = clock
        self._began = clock()
        self._board = Board()
        self._allowances: dict[tuple[str, str, int | str], _Allowance] = {}
        self._shown = 0
        self._hidden = 0
        self._held: list[str] | None = None
        self._history: History | None = None
        self._aftermath: Aftermath | None = None

    def __exit__(self, *exception: object) -> None:
        self.resume()
        self._settle()
        if self._aftermath:
            self._hidden += self._aftermath.left_out
            self._aftermath = None
        if self._hidden:
            self.stage(f"{counted(self._hidden, 'line')} of output not shown; logs/ has all of it")
            self._hidden = 0

    def stage(self, text: str) -> None:
        self._write([f"[{self._clock() - self._began:5.1f}s] {text}"])

    def event(self, event: Event, history: History) -> None:
        self._history = history
        if self._aftermath and isinstance(event, JobEnded):
            self._settle(event.job)
        elif self._aftermath and isinstance(event, Identified) and event.process in history.roster.processes:
            actor = history.actor(event)
            self._settle(actor.job, before_attempt=actor.attempt)
        if news := self._board.add(event, history):
            self.stage(news.text)
            if news.tone in ("bad", "fault"):
                self._expect_aftermath()

    def output(self, actor: Actor, lines: list[str]) -> None:
        if not self._aftermath and "Traceback" in "".join(lines):
            self._expect_aftermath()
        self._show(actor, self._aftermath.sift(actor, lines) if self._aftermath else lines)

    def _expect_aftermath(self) -> None:
        """Until there is a sign of trouble, output is not looked into."""
        if self._history and not (self._aftermath or self._verbose):
            from distlab.report.terminal.aftermath import Aftermath

            self._aftermath = Aftermath(self._history)

    def _settle(self, job: str | None = None, before_attempt: int | None = None) -> None:
        released, victims = self._aftermath.settle(job, before_attempt) if self._aftermath else ([], [])
        for actor, lines in released:
            self._show(actor, lines)
        if ranks := [each.rank for each in victims if each.rank is not None]:
            self.stage(f"the errors of {name_ranks(ranks)} about a lost peer are left in logs/")

    def _show(self, actor: Actor, lines: list[str]) -> None:
        if not self._verbose:
            lines = self._admit(actor, lines)
        if lines:
            self._write(prefixed(self._board.name(actor), lines, whole=self._verbose))

    def part(self, name: str, total: int) -> Progress:
        return _Part(self, name, self._verbose)

    def part_ended(self, name: str, result: Result) -> None:
        self.stage(f"{name}: {result.verdict.upper()}  {brief_gist(result)}")

    def suspend(self) -> None:
        self._held = self._held or []

    def resume(self) -> None:
        held, self._held = self._held, None
        if held:
            self._write(held)

    def _admit(self, actor: Actor, lines: list[str]) -> list[str]:
        now, wanted = self._clock(), len(lines)
        who = (actor.job, actor.role, actor.node if actor.rank is None else actor.rank)
        own = self._allowances.setdefault(who, _Allowance(now))
        own.lines = min(BURST_LINES, own.lines + (now - own.checked_at) * LINES_PER_SECOND)
        own.checked_at = now
        admitted = min(wanted, int(own.lines), LINES_PER_RANK - own.shown, LINES_PER_RUN - self._shown)
        own.lines -= admitted
        own.shown += admitted
        self._shown += admitted
        self._hidden += wanted - admitted
        if admitted == wanted or own.was_cut:
            return lines[:admitted]
        own.was_cut = True
        return [*lines[:admitted], "... from here on, lines are left out; --verbose shows all"]

    def _write(self, lines: list[str]) -> None:
        if self._held is not None:
            room = LINES_PER_RUN - len(self._held)
            self._held += lines[:room]
            self._hidden += len(lines[room:])
            return
        file = self._console.file if self._console else sys.stdout
        encoding = self._console.encoding if self._console else sys.stdout.encoding
        # Past rich, which is too slow for a job's whole output. A reader that left must not end the run.
        with contextlib.suppress(OSError):
            file.write("".join(for_log(self._prefix + each, encoding) + "\n" for each in lines))
            file.flush()


class _Part(Progress):
    """One of several runs. Their ranks' lines would drown the verdicts, so only --verbose shows them."""

    def __init__(self, whole: PlainProgress, name: str, verbose: bool) -> None:
        self._whole = whole
        self._name = name
        self._verbose = verbose
        self._board = Board()

    def stage(self, text: str) -> None:
        self._whole.stage(f"{self._name}: {text}")

    def event(self, event: Event, history: History) -> None:
        if (news := self._board.add(event, history)) and (self._verbose or news.tone in ("bad", "fault")):
            self.stage(news.text)

    def output(self, actor: Actor, lines: list[str]) -> None:
        if self._verbose:
            self._whole._write(prefixed(f"{self._name}: {self._board.name(actor)}", lines, whole=True))


def prefixed(name: str, lines: list[str], *, whole: bool) -> list[str]:
    limit = _VERBOSE_LINE_LENGTH if whole else _LINE_LENGTH
    return [f"{name} | {output_line(line, limit)}" for line in lines]

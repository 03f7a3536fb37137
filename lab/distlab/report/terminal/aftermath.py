"""Keeps what follows from one rank's failure off the terminal, so that the first error stays in sight.

When a rank dies, each of the others prints a traceback about a lost peer, and torchrun adds its own. The words alone do
not say who failed first. So such output is held until the attempt is over, and the history then decides whose is shown.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from distlab.history.error_messages import BROKEN_PIPE, CONNECTION_LOST, LOST_PEER
from distlab.history.failed_processes import failed_processes
from distlab.history.history import History
from distlab.history.roster import Actor, Process
from distlab.protocol.colours import without_colours
from distlab.protocol.events import Raised

_RANK_PREFIX = re.compile(r"\[rank\d+\]: ?")
_TRACEBACK = "Traceback (most recent call last):"
_CONTINUES = re.compile(r"\s*$|During handling of the above|The above exception was|Exception raised from |frame #\d+")
_NATIVE_WARNING = re.compile(r"\[?[WE]\d{3,4} \d\d:\d\d|\s+what\(\):")
_LAUNCHERS_NOTICE = re.compile(
    r"torch[./]distributed[./]elastic.*(Sending process \d+ closing signal|failed \(exitcode: |death signal, shutting)"
    r"|torch[./]multiprocessing[./]spawn.*Terminating process \d+ via signal"
)
_TORCHRUN_ERROR = re.compile(r"torch\.distributed\.elastic\.[\w.]+\.(ChildFailedError|SignalException)")
_LONGEST_TRACEBACK = 400
# A process's sockets close before its exit is seen, so its peers may raise first.
_EXIT_LAG_S = 1.0

Speaker = tuple[str, int | str, int]
"""A job, a rank or a node's launcher, and an attempt."""
Released = list[tuple[Actor, list[str]]]


@dataclass
class _Output:
    actor: Actor
    traceback: list[str] = field(default_factory=list)
    """One whose exception has yet to come."""
    held: list[str] = field(default_factory=list)
    rules_to_come: int = 0
    """torchrun's summary of failures stands between two rules of equals signs."""


class Aftermath:
    def __init__(self, history: History) -> None:
        self._history = history
        self._outputs: dict[Speaker, _Output] = {}
        self.left_out = 0
        """How many lines will never be shown."""

    def sift(self, actor: Actor, lines: list[str]) -> list[str]:
        """The lines to show now."""
        output = self._outputs.setdefault(_speaker(actor), _Output(actor))
        return [shown for line in lines for shown in self._sift_line(output, line)]

    def _sift_line(self, output: _Output, line: str) -> list[str]:
        text = _RANK_PREFIX.sub("", without_colours(line[:2000]), count=1)
        if output.rules_to_come or _LAUNCHERS_NOTICE.search(text):
            output.rules_to_come -= bool(output.rules_to_come) and text.startswith("=====")
            self.left_out += 1
            return []
        is_a_frame = output.traceback and text.startswith(" ") and len(output.traceback) < _LONGEST_TRACEBACK
        if is_a_frame or (text.startswith(_TRACEBACK) and not output.traceback):
            output.traceback.append(line)
            return []
        lines, output.traceback = [*output.traceback, line], []
        if len(lines) > 1 and (error := _TORCHRUN_ERROR.match(text)):
            output.rules_to_come = 2 * (error[1] == "ChildFailedError")
            self.left_out += len(lines)
            return []
        is_an_error = len(lines) > 1 or _NATIVE_WARNING.match(text)
        is_about_a_peer = is_an_error and any(each.search(text) for each in (LOST_PEER, CONNECTION_LOST, BROKEN_PIPE))
        goes_on = output.held and (_CONTINUES.match(text) or self._has_raised(output.actor))
        if (is_about_a_peer or goes_on) and len(output.held) < _LONGEST_TRACEBACK * 5:
            output.held += lines
            return []
        # It has caught the error, and is still at work.
        lines, output.held = [*output.held, *lines], []
        return lines

    def _has_raised(self, actor: Actor) -> bool:
        raisers = (self._history.actor(each) for each in self._history.of(Raised) if each.fatal)
        return _speaker(actor) in map(_speaker, raisers)

    def settle(self, job: str | None = None, before_attempt: int | None = None) -> tuple[Released, list[Actor]]:
        """What was held and is to be shown after all, and those whose output stays in the logs."""
        due = {
            who: output
            for who, output in self._outputs.items()
            if job in (None, who[0]) and (output.held or output.traceback)
            if before_attempt is None or (output.actor.role == "rank" and who[2] < before_attempt)
        }
        causes = {name: self._causes(name, due) for name in {who[0] for who in due}}
        released: Released = []
        victims = []
        for who, output in due.items():
            lines, text = [*output.held, *output.traceback], "\n".join(output.held)
            # The parent of spawned ranks prints their errors for them.
            quotes_a_cause = any(words and words in text for other, words in causes[who[0]].items() if other not in due)
            # A launcher's signal may cut a traceback short of its exception.
            may_be_a_victim = output.held or self._has_raised(output.actor)
            if not causes[who[0]] or who in causes[who[0]] or quotes_a_cause or not may_be_a_victim:
                released.append((output.actor, lines))
            else:
                victims.append(output.actor)
                self.left_out += len(lines)
            output.held, output.traceback = [], []
        return released, victims

    def _causes(self, job: str, due: dict[Speaker, _Output]) -> dict[Speaker, str]:
        """Who failed first, and who failed by an error of their own. Each comes with its exception's first line."""
        history = self._history
        attempts = {attempt for its_job, _, attempt in due if its_job == job}
        ended = [
            each
            for each in history.roster.principals(job)
            if (actor := history.roster.actor(each.id)).role != "launcher" and actor.attempt in attempts
            if history.has_failed(each) or history.was_killed(each) or each.preemption
        ]
        causes = [each.process for each in failed_processes(history, job) if each.cause == "own"]
        causes += sorted(ended, key=self._failed_at)[:1]
        return {
            _speaker(history.roster.actor(each.id)): (
                f"{each.raised.type}: {each.raised.message}".partition("\n")[0] if each.raised else ""
            )
            for each in causes
        }

    def _failed_at(self, process: Process) -> float:
        if fault := self._history.was_killed(process):
            return fault.time - _EXIT_LAG_S
        if process.raised:
            return process.raised.time
        was_stopped = process.exit and process.exit.signalled_by not in (None, process.id) and not process.preemption
        return float("inf") if was_stopped else process.ended - _EXIT_LAG_S


def _speaker(actor: Actor) -> Speaker:
    return actor.job, f"{actor.role} {actor.node}" if actor.rank is None else actor.rank, actor.attempt

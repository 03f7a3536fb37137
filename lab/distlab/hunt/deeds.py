"""What a job did in a run, by which the hunt tells one that refused its shape from one that did its work."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from distlab.base.paths import is_within, shape_of
from distlab.base.wording import wording_of
from distlab.history.collectives import call_logs
from distlab.history.history import History
from distlab.protocol.events import Dialled, FileChanged, JobEnded, Joined, ProcessEvent, Recorded

Deed = tuple[str, str]
_CONNECTED: Deed = ("connected", "")
_TIMES_IN_A_LOOP = 3
_LAST_LINES, _LINES_READ = 5, 20_000


@dataclass(frozen=True)
class Deeds:
    """Lines, files, records and collectives, each without its numbers."""

    done: frozenset[Deed] = frozenset()
    repeated: frozenset[Deed] = frozenset()
    """Those that one rank did again and again, as in a training loop."""
    last_words: tuple[str, ...] = ()
    """What the ranks printed last, if they all exited with 0 by themselves."""

    @property
    def are_only_words(self) -> bool:
        """The job printed a few lines and left, so how long it took says nothing of its work."""
        kinds = {deed[0] for deed in self.done - {_CONNECTED}}
        return bool(self.last_words) and not self.repeated and kinds == {"printed"}


def deeds_of(history: History, logs: Path) -> Deeds:
    times, last_words = Counter[tuple[object, Deed]](), list[str]()
    for log in sorted(logs.glob("*.rank*.log")):
        with log.open(encoding="utf-8", errors="replace") as file:
            lines = [line.strip() for line in islice(file, _LINES_READ) if line.strip()]
        times.update((log, ("printed", wording)) for wording in map(wording_of, lines) if wording)
        last_words += filter(wording_of, lines[-_LAST_LINES:])
    for event in history.events:
        if isinstance(event, ProcessEvent) and (deed := _deed(history, event)):
            if (actor := history.actor(event)).role != "launcher":
                times[actor, deed] += 1
    for calls in call_logs(history):
        if (actor := history.roster.actor(calls.process)).role != "launcher":
            for number, count in Counter(calls.form_numbers).items():
                form = calls.forms[number]
                times[actor, (form.operation, history.source(form.stack) or "")] += count
    is_orderly = all(each.how in ("finished", "stopped") for each in history.of(JobEnded)) and not any(
        map(history.has_failed, history.roster.processes.values())
    )
    return Deeds(
        frozenset(deed for _, deed in times),
        frozenset(deed for (_, deed), count in times.items() if count >= _TIMES_IN_A_LOOP and deed != _CONNECTED),
        tuple(last_words) if is_orderly else (),
    )


def _deed(history: History, event: ProcessEvent) -> Deed | None:
    if isinstance(event, Joined) or (isinstance(event, Dialled) and event.outcome == "connected"):
        return _CONNECTED
    if isinstance(event, Recorded):
        return "recorded", event.name
    if isinstance(event, FileChanged) and any(
        is_within(event.path, area) for area in (history.run.project, *history.run.shared)
    ):
        return "wrote", shape_of(event.path)
    return None


def refusal(deeds: Deeds, usual: Deeds, ranks: int) -> str | None:
    """Why a run tested nothing, if the job said something new and left without the work that it usually does."""
    new_lines = [line for line in deeds.last_words if ("printed", wording_of(line)) not in usual.done]
    undone = usual.done - deeds.done - ({_CONNECTED} if ranks == 1 else set())
    if not new_lines or not undone or usual.repeated & deeds.repeated:
        return None
    return f"the job does not take this shape: it printed {new_lines[0][:200]!r} and exited with 0, its work undone"

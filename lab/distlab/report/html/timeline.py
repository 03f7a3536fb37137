"""The page's timeline: how long each rank lived, what it did when, and the faults."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from distlab.history.collectives import CallLog, call_logs
from distlab.history.history import History
from distlab.protocol import events
from distlab.protocol.addresses import endpoint
from distlab.report.board import exit_words, run_news
from distlab.report.html.lanes import Lanes
from distlab.report.text import clip, printable

MOST_MARKS_PER_KIND = 100_000
CHANGES = {
    "overwrite": "wrote",
    "create": "created",
    "append": "appended to",
    "update": "updated",
    "rename": "moved a file to",
    "move": "moved away",
    "remove": "removed",
}


def file_changes(history: History) -> list[events.FileChanged]:
    """The changes worth showing: not those to folders, nor to Python's bytecode."""
    changes = history.of(events.FileChanged)
    return [each for each in changes if each.how in CHANGES and "/__pycache__/" not in each.path]


def dial_failed(history: History) -> Callable[[events.Dialled], bool]:
    """Tells a dial that never got through from one that only came early, as in any rendezvous."""
    dials = history.of(events.Dialled)
    reached = {(each.process, each.port): each.time for each in dials if each.outcome == "connected"}
    return lambda dial: reached.get((dial.process, dial.port), -math.inf) < dial.time


def timeline(history: History, lanes: Lanes) -> dict[str, Any]:
    """Marks are flat runs of `lane, microseconds, text, source`. The last two index `texts`."""
    texts: dict[str, int] = {"": 0}
    marks: dict[str, list[int]] = {}
    logs = call_logs(history)
    thinned = 0
    for kind, found, describe in _marked(history, _Calls(logs)):
        stride = math.ceil(len(found) / MOST_MARKS_PER_KIND) or 1
        thinned += len(found)
        flat = marks.setdefault(kind, [])
        for event in found.every(stride) if isinstance(found, _Calls) else found[::stride]:
            thinned -= 1
            if (lane := lanes.of(event.process)) is not None:
                source = lanes.source(getattr(event, "stack", [])) or ""
                text = texts.setdefault(describe(event), len(texts))
                flat += (lane, round(event.time * 1e6), text, texts.setdefault(source, len(texts)))
    # The history goes on while checks make their other runs, which in an audit takes many times as long as the job.
    drawn = (events.ProcessEvent, events.JobStarted, events.JobEnded, events.FaultFired, events.FaultHealed)
    end = max((event.time for event in history.events if isinstance(event, drawn)), default=0.0)
    lives = _lives(history, lanes, end)
    moments = _moments(history)
    return {
        # Making the nodes can take longer than the job, and would leave most of the picture empty.
        "start": min([*(life[1] for life in lives), *(each["time"] for each in moments if each["fault"])], default=0.0),
        "end": end,
        "marks": marks,
        "thinned": thinned,
        "texts": [_shown(text) for text in texts],
        "lives": lives,
        "waits": _waits(history, lanes, logs),
        "moments": moments,
    }


def _shown(text: str) -> str:
    return printable(clip(text, 300))


@dataclass
class _Calls:
    """A long run's collectives become events one at a time, since together they would outweigh its history."""

    logs: list[CallLog]

    def __len__(self) -> int:
        return sum(map(len, self.logs))

    def every(self, stride: int) -> Iterator[events.Collective]:
        of_logs = (map(log.call, range(0, len(log), stride)) for log in self.logs)
        return heapq.merge(*of_logs, key=lambda call: call.time)


def _marked(history: History, calls: _Calls) -> Iterator[tuple[str, list[Any] | _Calls, Callable[[Any], str]]]:
    """The kinds of mark, each with its events and the words for one of them."""
    of, shorten = history.of, cache(history.shorten)
    dials, failed = of(events.Dialled), dial_failed(history)
    yield "write", file_changes(history), lambda e: f"{CHANGES[e.how]} {shorten(e.path)}"
    yield "port", of(events.Listened), lambda e: f"listened on {endpoint(e.address, e.port)}"
    yield "port", [e for e in dials if not failed(e)], _dial
    yield "collective", of(events.Joined), lambda e: f"joined as rank {e.rank} of {e.world}"
    yield "collective", calls, lambda e: f"{e.operation} #{e.sequence} {e.shapes or ''}"
    yield "error", [e for e in dials if failed(e)], _dial
    yield "error", [e for e in of(events.Bound) if e.error], lambda e: f"bind to port {e.port}: {e.error}"
    yield "error", of(events.LookupFailed), lambda e: f"could not resolve {e.name}"
    yield "error", of(events.Raised), lambda e: f"{e.type}: {e.message}"


def _dial(event: events.Dialled) -> str:
    return f"dialled {endpoint(event.address, event.port)}: {event.outcome}"


def _lives(history: History, lanes: Lanes, end: float) -> list[list[Any]]:
    """`[lane, start, end, failed, text]` for each process that is the topmost of its lane."""
    lives = []
    for process in history.roster.processes.values():
        lane = lanes.of(process.id)
        if process.parent and lanes.of(process.parent.id) == lane:
            continue
        ending = process.exit
        failed = bool(ending and ending.status and ending.signalled_by != "lab")
        how = exit_words(ending.status) if ending else "no exit was seen"
        text = _shown(f"{how}: {' '.join(process.argv)}" if process.argv else how)
        lives.append([lane, process.started, min(process.ended, end), failed, text])
    return lives


def _waits(history: History, lanes: Lanes, logs: list[CallLog]) -> list[list[Any]]:
    """`[lane, start, end, text]` for each process that was found waiting, from the last call that it began."""
    began: dict[str, float] = {}
    for call in (*history.of(events.Rendezvous), *history.of(events.Joining), *(log.call(-1) for log in logs)):
        began[call.process] = max(call.time, began.get(call.process, 0.0))
    waits = []
    for found in history.of(events.Snapshot):
        if found.call and found.process in began and (lane := lanes.of(found.process)) is not None:
            source = lanes.source(found.stack)
            text = _shown(f"waiting in {found.call}" + (f" at {source}" if source else ""))
            waits.append([lane, min(began[found.process], found.time), found.time, text])
    return waits


def _moments(history: History) -> list[dict[str, Any]]:
    """What concerns the whole cluster. A fault that healed lasts `until` then."""
    healed = {event.index: event.time for event in history.of(events.FaultHealed)}
    found = [
        *history.of(events.JobStarted),
        *history.of(events.JobReady),
        *history.of(events.JobEnded),
        *history.of(events.FaultFired),
        *history.of(events.FaultHealed),
    ]
    return [
        {
            "time": event.time,
            "text": _shown(news.text),
            "fault": news.tone == "fault",
            "until": healed.get(event.index) if isinstance(event, events.FaultFired) else None,
        }
        for event in sorted(found, key=lambda event: event.time)
        if (news := run_news(event))
    ]

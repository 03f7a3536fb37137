"""The page's tables: who wrote which file, who listened and dialled, and where ranks were."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from distlab.base.paths import is_within
from distlab.history.history import History
from distlab.history.result import Finding, Result
from distlab.protocol import events
from distlab.report.html.lanes import Lanes
from distlab.report.html.timeline import CHANGES, dial_failed, file_changes
from distlab.report.text import clip, link_to, printable

MOST_ROWS = 2000
MOST_STACKS = 100
_MOST_FRAMES = 100
_OUTCOMES = {"refused": "got a refusal", "no-answer": "got no answer", "no-route": "found no route"}
# What `tempfile`, `multiprocessing` and torch name for themselves.
_SCRATCH = re.compile(r"^/dev/|/(tmp\w{8}|pymp-\w+|torch(elastic|inductor)_[^/]+|torch-shm-dir-\w+)(/|$)")
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _deeds(
    found: Iterable[Any],
    lanes: Lanes,
    what: Callable[[Any], str],
    bad: Callable[[Any], bool] = lambda _: False,
) -> list[dict[str, Any]]:
    """One entry for all who did the same thing at the same line."""
    groups = _grouped(found, lambda event: (what(event), lanes.source(getattr(event, "stack", []))))
    return [
        {
            "who": lanes.describe(event.process for event in group),
            "what": deed,
            "source": source,
            "times": len(group),
            "bad": any(map(bad, group)),
        }
        for (deed, source), group in groups.items()
    ]


def file_table(history: History, lanes: Lanes, result: Result) -> dict[str, Any]:
    """A row per file and disk. Those that findings name come first, then the user's others, and then libraries' own."""
    blamed = _grouped(result.findings, lambda each: each.path and history.absolute(each.path))
    changes = _grouped(file_changes(history), lambda event: (event.path, history.disk(event.node, event.path)))
    kept = {(event.path, event.disk): event for event in history.of(events.FileKept)}
    roots = [history.run.project, *history.run.shared]

    def is_users(file: tuple[str, str]) -> bool:
        path = file[0]
        if path in blamed:
            return True
        if any(is_within(path, root) for root in roots):
            return file in kept or not _SCRATCH.search(f"./{history.shorten(path)}")
        # Elsewhere, libraries keep their caches in hidden folders and remove their temporary files.
        return file in kept and "/." not in path and not _SCRATCH.search(path)

    seen = {*changes, *(file for file in kept if "/__pycache__/" not in file[0])}
    users = set(filter(is_users, seen))
    files = sorted(
        seen,
        key=lambda file: (
            file[0] not in blamed,
            file not in users,
            not any(is_within(file[0], root) for root in roots),
            _in_counting_order(file[0]),
            file,
        ),
    )
    rows = []
    for path, disk in files[:MOST_ROWS]:
        end = kept.get((path, disk))
        rows.append(
            {
                "path": printable(history.shorten(path)),
                "disk": disk,
                "isUsers": (path, disk) in users,
                "findings": _kinds(blamed.get(path, [])),
                "writers": _deeds(changes.get((path, disk), []), lanes, _change),
                "size": end.size if end else None,
                "link": link_to(end.stored) if end and end.stored else None,
            }
        )
    return {"rows": rows, "more": len(files) - len(rows)}


def _kinds(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.kind for finding in findings))


def _in_counting_order(path: str) -> str:
    """Puts step7.pt before step11.pt."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), path)


def _change(event: events.FileChanged) -> str:
    return {"move": "moved it away", "rename": "moved a file here"}.get(event.how) or f"{CHANGES[event.how]} it"


def port_table(history: History, lanes: Lanes, result: Result) -> dict[str, Any]:
    """A row per node and port. Those that findings name come first, and then the fixed ones."""
    blamed = _grouped(result.findings, lambda each: each.port)
    failed_binds = [event for event in history.of(events.Bound) if event.error]
    holders: list[events.Listened | events.Bound] = [*history.of(events.Listened), *failed_binds]
    listeners = _grouped(holders, lambda event: (event.node, event.port))
    dials = _grouped(history.of(events.Dialled), lambda event: (_dialled_node(history, event), event.port))
    blocks = _grouped(
        history.of(events.Blocked),
        lambda event: (history.node_at(event.destination) or event.destination, event.port),
    )
    failed = dial_failed(history)
    chosen = {(event.node, event.port) for event in holders if not event.requested}
    ports = sorted({*listeners, *dials, *blocks}, key=lambda at: (at[1] not in blamed, at in chosen, at[1], at))
    rows = [
        {
            "node": at[0],
            "port": at[1],
            "fixed": at not in chosen,
            "findings": _kinds(blamed.get(at[1], [])),
            "listeners": _deeds(listeners.get(at, []), lanes, _listening, lambda e: isinstance(e, events.Bound)),
            "diallers": _deeds(dials.get(at, []), lanes, _outcome, failed),
            "blocked": sorted({f"{event.cause} blocked {event.source}" for event in blocks.get(at, [])}),
        }
        for at in ports[:MOST_ROWS]
    ]
    lookups = _deeds(history.of(events.LookupFailed), lanes, lambda e: f"could not resolve {e.name}")
    return {"rows": rows, "more": len(ports) - len(rows), "lookups": lookups[:MOST_STACKS]}


def _listening(event: events.Listened | events.Bound) -> str:
    if isinstance(event, events.Bound):
        return f"could not bind: {event.error}"
    return "on all addresses" if event.address in ("::", "0.0.0.0") else f"on {event.address}"


def _outcome(event: events.Dialled) -> str:
    return _OUTCOMES.get(event.outcome, event.outcome)


def _dialled_node(history: History, event: events.Dialled) -> str:
    address = event.address.removeprefix("::ffff:")
    if address.startswith("127.") or address in ("::1", "::", "0.0.0.0"):
        return event.node
    return history.node_at(address) or address


def stack_groups(history: History, lanes: Lanes) -> dict[str, Any]:
    """Ranks with one stack share an entry: exceptions in order of time, then the rarest waits first."""

    def frames_of(stack: events.Stack) -> tuple[tuple[Any, ...], ...]:
        # A warm start leaves the lab's own frames outside the program's.
        outer = itertools.dropwhile(lambda frame: frame[0] == "<string>" or "/distlab/probe/" in frame[0], stack)
        return tuple(tuple(frame) for frame in (list(outer) or stack)[-_MOST_FRAMES:])

    # A process can be seen twice, from within and by a signal, and only the first names its call.
    snapshots = {each.process: each for each in sorted(history.of(events.Snapshot), key=lambda each: bool(each.call))}

    raised = _grouped(history.of(events.Raised), lambda e: (e.type, frames_of(e.stack)))
    waiting = _grouped(snapshots.values(), lambda e: (e.call, e.handling, frames_of(e.stack)))
    groups: list[list[Any]] = [*raised.values(), *sorted(waiting.values(), key=len)]
    entries = [
        {
            "who": lanes.describe(event.process for event in group),
            "isLaunchers": all(map(lanes.is_launchers, (event.process for event in group))),
            "raised": isinstance(group[0], events.Raised),
            **_stack_words(group, history),
            "frames": [
                [history.shorten(file), line, function, history.is_user_code(file)]
                for file, line, function, *_ in frames_of(group[0].stack)
            ],
        }
        for group in groups[:MOST_STACKS]
    ]
    return {"rows": entries, "more": len(groups) - len(entries)}


def _stack_words(group: list[Any], history: History) -> dict[str, Any]:
    first = group[0]
    if isinstance(first, events.Raised):
        messages = list(dict.fromkeys(event.message for event in group))
        details = [*messages[:3], *(f"caused by {cause}" for cause in first.causes[:5])]
        if len(messages) > 3:
            details.insert(3, f"and {len(messages) - 3} other messages")
        return {"title": f"raised {first.type}", "details": [clip(each, 4000) for each in details if each]}
    source = history.source(first.handling_stack)
    handling = f"while handling {first.handling}" + (f" from {source}" if source else "")
    return {
        "title": f"waiting in {first.call}" if first.call else "still running",
        "details": [clip(handling, 4000)] if first.handling else [],
    }

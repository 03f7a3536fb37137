"""Finds, among the stacks that a run recorded, the calls that led to a finding's line."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from distlab.history.history import History
from distlab.history.result import FAILURE_KINDS, Finding
from distlab.history.runs import MissingEvidence, Run
from distlab.protocol.events import CollectivesFolded, Frame, ProcessEvent, Quitting, Raised, Snapshot, Stack
from distlab.protocol.training import DATA_NAME


class _Visit(NamedTuple):
    """A process was at a line."""

    event: ProcessEvent
    stack: Stack


class CallPaths:
    def __init__(self) -> None:
        self._visits: dict[History, dict[str | None, list[_Visit]]] = {}

    def to(self, finding: Finding, run: Run) -> list[Frame]:
        """The user's frames, outermost first, down to the finding's line.

        A finding names a line and not a stack. If its ranks got there in several ways, only what those have in
        common is given, so no call is shown that may be the wrong one.
        """
        history = run.history
        if history not in self._visits:
            self._visits[history] = defaultdict(list)
            for visit in _visits_in(run):
                self._visits[history][history.source(visit.stack)].append(visit)
        visits = self._visits[history].get(finding.source, [])
        for fits in _clues(finding, history):
            visits = [each for each in visits if fits(each.event)] or visits
        stacks = {tuple(tuple(frame[:3]) for frame in reversed(each.stack)) for each in visits}
        own = [[frame for frame in stack if history.is_user_code(frame[0])] for stack in stacks]
        common = [frames[0] for frames in takewhile(lambda frames: len(set(frames)) == 1, zip(*own, strict=False))]
        # Recursion repeats a frame.
        return [list(frame) for frame, _ in groupby(reversed(common))]


def _clues(finding: Finding, history: History) -> Iterator[Callable[[ProcessEvent], bool]]:
    processes = history.roster.processes
    yield lambda event: event.process in processes and processes[event.process].job == finding.job
    yield lambda event: event.process in processes and history.actor(event).rank in finding.ranks
    if finding.path:
        path = history.absolute(finding.path)
        yield lambda event: getattr(event, "path", None) == path
    if finding.port:
        yield lambda event: getattr(event, "port", None) == finding.port
    yield lambda event: event.time == finding.time
    if finding.kind in FAILURE_KINDS:
        yield lambda event: isinstance(event, Raised | Snapshot | Quitting)


def _visits_in(run: Run) -> Iterator[_Visit]:
    for event in run.history.events:
        if isinstance(event, CollectivesFolded):
            yield from (_Visit(event, stack) for _, stack in event.new_stacks)
        elif isinstance(event, ProcessEvent) and _is_a_stack(stack := getattr(event, "stack", None)):
            yield _Visit(event, stack or [])
    # The training journal has its own stacks. Its check has already said so if it cannot be read.
    with contextlib.suppress(MissingEvidence, ValueError):
        for stored, file in run.data_files(DATA_NAME):
            stacks = (json.loads(line).get("stack") for line in file if b'"stack"' in line and line.endswith(b"\n"))
            yield from (_Visit(stored, stack) for stack in stacks if stack)


def _is_a_stack(value: object) -> bool:
    """Another package's event may mean something else by the name."""
    return isinstance(value, list) and all(isinstance(each, list | tuple) and len(each) >= 3 for each in value)

"""A run's events, with the questions that checks and reports ask of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, cast

from distlab.base.paths import absolute, is_within, matches, shorten
from distlab.history.drift import Drift
from distlab.history.roster import Actor, Process, Roster
from distlab.protocol.events import (
    ClockMoved,
    Event,
    FaultFired,
    Frame,
    JobEnded,
    JobStarted,
    Linked,
    Preempted,
    ProcessEvent,
    RunStarted,
    Stack,
)
from distlab.protocol.node_paths import names_of

SomeEvent = TypeVar("SomeEvent", bound=Event)
_NOT_USER_CODE = ("/site-packages/", "/dist-packages/", "/.distlab/", "/distlab/probe/")


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.roster = Roster()
        self.drift = Drift()
        self.run = RunStarted(runtime="", seed=0, project="/", home="/")
        self._by_kind: dict[type[Event], list[Event]] = defaultdict(list)
        self._unsorted: set[type[Event]] = set()
        self._links: set[tuple[str, str]] = set()
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        self.events.append(event)
        alike = self._by_kind[type(event)]
        if alike and alike[-1].time > event.time:
            self._unsorted.add(type(event))
        alike.append(event)
        self.roster.add(event)
        if isinstance(event, RunStarted):
            self.run = event
        elif isinstance(event, Linked):
            self._links.add((event.link, event.target))
        elif isinstance(event, ClockMoved):
            self.drift.add(event)

    def of(self, kind: type[SomeEvent]) -> list[SomeEvent]:
        """The events of one kind, in order of time."""
        if kind in self._unsorted:
            self._by_kind[kind].sort(key=lambda event: event.time)
            self._unsorted.discard(kind)
        return cast("list[SomeEvent]", self._by_kind[kind])

    def actor(self, event: ProcessEvent) -> Actor:
        return self.roster.actor(event.process, event.time)

    def ending(self, job: str) -> JobEnded | None:
        return next((event for event in self.of(JobEnded) if event.job == job), None)

    def planned_ranks(self, job: str) -> dict[str, list[int]]:
        """The ranks on each node, as the job was last started."""
        plans = [event.ranks for event in self.of(JobStarted) if event.job == job]
        plans += [event.ranks for event in self.of(Preempted) if event.job == job]
        return next(filter(None, reversed(plans)), {})

    def rank_nodes(self, job: str) -> dict[int, str]:
        """The node on which each rank of a job last ran."""
        actors = (self.roster.actor(process.id) for process in self.roster.since_restart(job))
        return dict(sorted({actor.rank: actor.node for actor in actors if actor.rank is not None}.items()))

    def rank_actors(self, job: str) -> dict[int, Actor]:
        """Each rank of a job, as it last ran. A driver speaks for rank 0, though a worker has that rank too."""
        processes = sorted(self.roster.since_restart(job), key=lambda process: not process.is_pooled)
        actors = (self.roster.actor(process.id) for process in processes)
        return {actor.rank: actor for actor in actors if actor.rank is not None}

    def ranks_of(self, job: str, attempt: int | None = None) -> list[Process]:
        """The processes that are a job's ranks, less those that a pool of workers such as Ray's looks after.

        Those of a preempted attempt are given only if `attempt` names it.
        """
        return [
            process
            for process in (self.roster.since_restart(job) if attempt is None else self.roster.principals(job))
            if (actor := self.roster.actor(process.id)).role == "rank"
            and attempt in (None, actor.attempt)
            and not any(each.role == "worker" for each in process.lineage())
        ]

    def has_pool(self, job: str) -> bool:
        """Whether a pool of workers, such as Ray's, does the job's work."""
        return any(each.role == "worker" for each in self.roster.principals(job))

    def was_killed(self, process: Process) -> FaultFired | None:
        """The fault that killed a process, if one did."""
        kills = (fault for fault in self.of(FaultFired) if fault.kind in ("kill", "restart"))
        return next((fault for fault in kills if process.id in fault.processes), None)

    def has_failed(self, process: Process) -> bool:
        """Whether a process raised or ended badly, and not because the lab stopped it."""
        if process.preemption or self.was_killed(process):
            return False
        ending, exit_ = self.ending(process.job), process.exit
        if process.raised and (ending is None or process.raised.time <= ending.time):
            return True
        if exit_ is None or not exit_.status or exit_.signalled_by == "lab":
            return False
        # A gloo thread can abort a process that has finished its program (pytorch/pytorch#190489).
        is_torchs_race = process.is_finishing and any("without an active exception" in x for x in exit_.last_output)
        return not is_torchs_race and (ending is None or exit_.time <= ending.time)

    def node_at(self, address: str) -> str | None:
        owned = (*self.run.addresses.items(), *self.run.second_addresses.items())
        return next((node for node, own in owned if own == address), None)

    def disk(self, node: str, path: str) -> str:
        """The disk that holds a path as a node sees it: "shared", or the node's name."""
        shared = max((len(each) for each in self.run.shared if is_within(path, each)), default=0)
        private = max((len(each) for each in self.run.private if is_within(path, each)), default=0)
        return "shared" if shared > private else node

    def absolute(self, path: str) -> str:
        return absolute(path, self.run.project, self.run.home)

    def names(self, path: str) -> list[str]:
        """A file's own path, and then those that lead to it through links."""
        return names_of(path, sorted(self._links))

    def matches(self, pattern: str, path: str) -> bool:
        return any(matches(pattern, name, self.run.project, self.run.home) for name in self.names(path))

    def is_in_jobs_folders(self, path: str) -> bool:
        """Whether a file lies in the project or a shared folder. Elsewhere most files are libraries' own."""
        return any(is_within(name, area) for name in self.names(path) for area in (self.run.project, *self.run.shared))

    def shorten(self, path: str) -> str:
        return shorten(path, self.run.project)

    def is_user_code(self, file: str) -> bool:
        # Cython's frames, such as Ray's, have only the path at which they were built.
        if file.startswith("<") or (file.endswith((".pyx", ".pxi")) and not file.startswith("/")):
            return False
        if any(part in file for part in _NOT_USER_CODE):
            return False
        return not any(is_within(file, folder) for folder in self.run.libraries)

    def user_frame(self, stack: Stack) -> Frame | None:
        """The innermost frame of the user's own code."""
        return next((frame for frame in reversed(stack) if self.is_user_code(frame[0])), None)

    def source(self, stack: Stack) -> str | None:
        """A stack as "train.py:41": the user's innermost line or, failing that, a library's."""
        frame = self.user_frame(stack) or next(
            (each for each in reversed(stack) if "/distlab/" not in each[0] and "<frozen" not in each[0]),
            None,
        )
        return None if frame is None else f"{self.shorten(frame[0])}:{frame[1]}"

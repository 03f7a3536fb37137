"""Which rank each process of a run belongs to."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from distlab.protocol.codes import Role
from distlab.protocol.events import (
    Event,
    Executed,
    Exited,
    Finishing,
    Identified,
    Joined,
    Joining,
    Labelled,
    LoggedIn,
    Preempted,
    ProcessEvent,
    Raised,
    Spawned,
)

Cohort = tuple[str, int, int]
"""A job, a launch and an attempt."""


@dataclass(slots=True, eq=False)
class Process:
    id: str
    job: str
    parent: Process | None
    started: float
    argv: list[str]
    identity: Identified | None = None
    joining: Joining | None = None
    joined: Joined | None = None
    raised: Raised | None = None
    exit: Exited | None = None
    is_finishing: bool = False
    labels: list[Labelled] = field(default_factory=list)
    after_preemption: Preempted | None = None
    """The last one of its job before it started."""
    preemption: Preempted | None = None
    """The one that ended its attempt. However it ended then, that was no failure."""
    has_successor: bool = False
    """Its launcher started another in its place."""

    @property
    def was_replaced(self) -> bool:
        return any(each.has_successor for each in self.lineage())

    @property
    def first_attempt(self) -> int:
        return self.after_preemption.attempt if self.after_preemption else 0

    @property
    def node(self) -> str:
        return self.id.partition(":")[0]

    @property
    def ended(self) -> float:
        return self.exit.time if self.exit else math.inf

    @property
    def role(self) -> Role | None:
        return self.identity.role if self.identity else None

    @property
    def is_pooled(self) -> bool:
        """Whether a pool of workers such as Ray's looks after it."""
        return any(each.role == "worker" for each in self.lineage())

    @property
    def is_guessed_rank(self) -> bool:
        return bool(self.identity and self.identity.is_guess and not self.joining)

    def lineage(self) -> list[Process]:
        """This process, then its ancestors."""
        line = [self]
        while line[-1].parent:
            line.append(line[-1].parent)
        return line


@dataclass(frozen=True, slots=True)
class Actor:
    """Who answers for what a process did: a rank, a worker without one, or the launcher."""

    job: str
    node: str
    role: Literal["rank", "worker", "launcher"]
    rank: int | None = None
    local_rank: int | None = field(default=None, compare=False)
    attempt: int = 0
    launch: int = 0
    """Counts the `srun` calls of a batch script, from 1. Each has its own ranks and attempts."""
    label: str | None = field(default=None, compare=False)
    worker: str | None = None
    """Tells workers apart, since they have no rank."""

    @property
    def cohort(self) -> Cohort:
        """Is equal for the ranks that ran together."""
        return self.job, self.launch, self.attempt

    def __str__(self) -> str:
        if self.role == "launcher":
            return f"the launcher on {self.node}"
        if self.rank is None:
            return f"{self.label or 'a worker'} on {self.node}"
        local = "" if self.local_rank is None else f", local rank {self.local_rank}"
        return f"rank {self.rank} ({self.node}{local}{f', {self.label}' if self.label else ''})"


class Roster:
    """The process tree of a run, fed one event at a time. Later events can change earlier answers."""

    def __init__(self) -> None:
        self.processes: dict[str, Process] = {}
        self._principals: dict[str, Process] = {}
        self._preemptions: dict[str, Preempted] = {}
        self._actors: dict[str, Actor] | None = None

    def add(self, event: Event) -> None:
        if isinstance(event, Spawned):
            parent = self.processes.get(event.parent or "")
            argv = event.argv or (parent.argv if parent else [])
            self.processes[event.process] = Process(event.process, event.job, parent, event.time, argv)
            self.processes[event.process].after_preemption = self._preemptions.get(event.job)
            return
        if isinstance(event, Preempted):
            self._preemptions[event.job] = event
            for each in (
                each for each in self.processes.values() if each.job == event.job and each.id not in event.spared
            ):
                each.preemption = each.preemption or event
        process = self.processes.get(event.process) if isinstance(event, ProcessEvent) else None
        if process is None:
            return
        if isinstance(event, Identified):
            # A task that turns out to be torchrun stays in its launch.
            event.step = event.step or (process.identity.step if process.identity else 0)
            process.identity = event
            if earlier := self.processes.get(event.replaces or ""):
                earlier.has_successor = True
        elif isinstance(event, Joining):
            process.joining = process.joining or event
        elif isinstance(event, Joined):
            process.joined = event
        elif isinstance(event, Raised) and event.fatal:
            process.raised = event
        elif isinstance(event, Exited):
            process.exit = event
        elif isinstance(event, Finishing):
            process.is_finishing = True
        elif isinstance(event, Executed):
            process.argv = event.argv
        elif isinstance(event, LoggedIn):
            process.parent = self.processes.get(event.caller)
            self._actors = None
        elif isinstance(event, Labelled):
            process.labels.append(event)
        if isinstance(event, Identified | Joining):
            self._principals[process.id] = process
        if isinstance(event, Identified | Joining | Exited) and process.id in self._principals:
            self._actors = None

    def principals(self, job: str) -> list[Process]:
        """The job's processes that have a role or a rank of their own, oldest first."""
        return sorted((p for p in self._principals.values() if p.job == job), key=lambda p: p.started)

    def actor(self, process_id: str, time: float = math.inf) -> Actor:
        """Who answers for a process. `time` picks the task that a worker was running."""
        if self._actors is None:
            self._actors = {}
            for job in {process.job for process in self._principals.values()}:
                self._actors.update(_assign_actors(self.principals(job)))
        process = self.processes[process_id]
        for ancestor in process.lineage():
            if actor := self._actors.get(ancestor.id):
                labels = [each.label for each in ancestor.labels if each.time <= time]
                return _with_label(actor, labels[-1]) if labels else actor
        return Actor(process.job, process.node, "launcher", attempt=process.first_attempt)

    def since_restart(self, job: str) -> list[Process]:
        """The job's principals, less those of attempts that were preempted or replaced, and followed by another."""
        return [x for x in self.principals(job) if not (x.preemption and x.preemption.ranks) and not x.was_replaced]

    def last_attempt(self, job: str, launch: int = 0) -> int:
        actors = (self.actor(process.id) for process in self.principals(job))
        return max((actor.attempt for actor in actors if actor.launch == launch), default=0)


def _with_label(actor: Actor, label: str) -> Actor:
    return Actor(
        actor.job,
        actor.node,
        actor.role,
        actor.rank,
        actor.local_rank,
        actor.attempt,
        actor.launch,
        label,
        actor.worker,
    )


def _launch_of(process: Process) -> int:
    return max((each.identity.step for each in process.lineage() if each.identity), default=0)


def _own_rank(process: Process) -> tuple[int, int | None, int | None] | None:
    """The rank, local rank and world size of a process that is a rank in its own right."""
    identity, joining = process.identity, process.joining
    if identity and identity.role == "rank" and identity.rank is not None:
        return identity.rank, identity.local_rank, identity.world
    # A command that was taken for a launcher may join a group itself.
    if joining and (process.role != "launcher" or process.parent is None):
        return joining.rank, joining.local_rank, None
    return None


def _is_alone(process: Process) -> bool:
    return process.role != "rank" and process.joining is not None and process.joining.world == 1


def _script_of(process: Process) -> str:
    return next((word.rpartition("/")[2] for word in process.argv[1:] if not word.startswith("-")), "")


def _is_beside_the_ranks(process: Process, principals: list[Process]) -> bool:
    """A program that was taken for a rank, on a node whose ranks turn out to run another, as TensorBoard is."""
    if not process.is_guessed_rank:
        return False
    ranks = [x for x in principals if x.node == process.node and (x.joining or x.role in ("rank", "starter"))]
    ranks = [each for each in ranks if not each.is_guessed_rank]
    return bool(ranks) and not any(process in x.lineage() or _script_of(x) == _script_of(process) for x in ranks)


def _assign_actors(principals: list[Process]) -> dict[str, Actor]:
    actors = _number_ranks(principals)
    for process in principals:
        if process.id in actors or process.identity is None:
            continue
        job, node, launch = process.job, process.node, _launch_of(process)
        if process.role == "starter" and not _is_beside_the_ranks(process, principals):
            below = [
                actors[other.id]
                for other in principals
                if other.node == node and other.id in actors and process in other.lineage()
            ]
            lowest = min(below, key=lambda actor: (actor.attempt, actor.rank or 0), default=None)
            rank, attempt = (lowest.rank, lowest.attempt) if lowest else (process.identity.rank, process.first_attempt)
            actors[process.id] = Actor(job, node, "rank", rank, None, attempt, launch)
        elif process.role == "worker":
            actors[process.id] = Actor(
                job, node, "worker", attempt=process.first_attempt, launch=launch, worker=process.id
            )
        else:
            actors[process.id] = Actor(job, node, "launcher", attempt=process.first_attempt, launch=launch)
    return actors


def _number_ranks(principals: list[Process]) -> dict[str, Actor]:
    """Launchers count restarts differently on each node, so attempts are told from the ranks' lives."""
    actors: dict[str, Actor] = {}
    attempts: dict[int, int] = defaultdict(int)
    holders: dict[int, dict[int, Process]] = defaultdict(dict)
    worlds: dict[int, int | None] = {}
    for process in principals:
        if (own := _own_rank(process)) is None:
            continue
        rank, local_rank, world = own
        wrapper = next((actors[each.id] for each in process.lineage()[1:] if each.id in actors), None)
        if wrapper and wrapper.rank == rank and process.role != "rank":
            actors[process.id] = wrapper
            continue
        launch = _launch_of(process)
        earlier = holders[launch].get(rank)
        if earlier and earlier.node != process.node and _is_alone(earlier) and _is_alone(process):
            earlier = None  # Each node made a world of its own, and one was done sooner.
        began = process.joining.time if process.role != "rank" and process.joining else process.started
        resized = world is not None and worlds.get(launch) not in (None, world)
        if (earlier and earlier.ended <= began) or resized or attempts[launch] < process.first_attempt:
            attempts[launch] = max(attempts[launch] + 1, process.first_attempt)
            holders[launch].clear()
        holders[launch][rank] = process
        worlds[launch] = world
        actors[process.id] = Actor(process.job, process.node, "rank", rank, local_rank, attempts[launch], launch)
    return actors

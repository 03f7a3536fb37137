"""Lets clusters start as the machine's cores and memory allow, so that load never causes a false timeout.

One user's threads and processes form one queue. Each holds a ticket, a locked file that says what its cluster
needs, and starts once that fits beside all earlier tickets. No one overtakes, so no one starves.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.words import counted
from distlab.lab.capacity import (
    cluster_bytes,
    cluster_tasks,
    is_queued_elsewhere,
    memory_limit,
    rank_limit,
    ranks_at_once,
    task_limit,
)
from distlab.scenario.matrix import cells
from distlab.scenario.model.scenario import Scenario

_POLL_S = 0.1
_BRIDGE_PORTS = 1023
_thread = threading.local()


@dataclass(frozen=True)
class Need:
    ranks: int
    memory_bytes: int


@dataclass(frozen=True)
class _Ticket(Need):
    pid: int
    under: int | None
    """The ancestor that held a ticket at the time. Its descendants queue among themselves, since it waits for them."""


def require_room(scenario: Scenario, caller: Caller, runtime: str | None = None) -> None:
    """Raises LabError if a cell clearly cannot fit in memory or the kernel's limits. What might fit is let through."""
    for cell in cells(scenario):
        if lack := _lack(cell.scenario, caller, runtime):
            shape = f"{counted(ranks_at_once(cell.scenario), 'rank')} on {counted(cell.scenario.cluster.nodes, 'node')}"
            raise LabError(f"a cluster of {shape} needs {lack}")


def _lack(scenario: Scenario, caller: Caller, runtime: str | None) -> str | None:
    memory, needed = memory_limit(scenario, caller, runtime), cluster_bytes(scenario, caller, runtime, at_least=True)
    if memory and needed > memory.bytes:
        warm = scenario.model_copy(update={"warm": True})
        would_warm_help = not scenario.warm and cluster_bytes(warm, caller, runtime, at_least=True) <= memory.bytes
        return (
            f"at least {needed / 2**30:.1f} GiB of memory, and {memory.what} is {memory.bytes / 2**30:.1f} GiB. "
            f"Use fewer ranks, {'or --warm, under which ranks share their imports, ' * would_warm_help}"
            f"or {memory.how_to_raise}"
        )
    if (limit := task_limit(scenario, caller, runtime)) and (tasks := cluster_tasks(scenario)) > limit.tasks:
        return (
            f"at least {tasks} processes and threads, and {limit.what} is {limit.tasks}. "
            f"Use fewer ranks, or {limit.how_to_raise}"
        )
    if scenario.cluster.nodes > _BRIDGE_PORTS:
        return f"more than the {_BRIDGE_PORTS} ports of a Linux bridge, which no setting raises. Use fewer nodes"
    return None


@contextlib.contextmanager
def admit(
    scenario: Scenario, caller: Caller, runtime: str | None, on_wait: Callable[[str], None] | None = None
) -> Iterator[None]:
    """Waits until the scenario's largest cell fits, or has the machine to itself, and holds its place meanwhile.

    `on_wait` gets a sentence whenever the reason for waiting changes. A run inside an admitted one does not wait.
    """
    if getattr(_thread, "is_admitted", False) or is_queued_elsewhere(caller, runtime):
        yield
        return
    tell = on_wait or (lambda _: None)
    with contextlib.ExitStack() as held:
        try:
            _wait_for_turn(scenario, caller, runtime, held, tell)
        except OSError as error:
            tell(f"starting without waiting for other runs: {error}; set DISTLAB_QUEUE to a folder of your own")
        _thread.is_admitted = True
        held.callback(setattr, _thread, "is_admitted", False)
        yield


def _wait_for_turn(
    scenario: Scenario, caller: Caller, runtime: str | None, held: contextlib.ExitStack, tell: Callable[[str], None]
) -> None:
    scenarios = [cell.scenario for cell in cells(scenario)]
    own_bytes = max(cluster_bytes(each, caller, runtime) for each in scenarios)
    folder = _queue_folder(caller)
    with _locked(folder):
        others = _live_tickets(folder)
        under = _ancestor_among(others)
        own = _Ticket(max(map(ranks_at_once, scenarios)), own_bytes, os.getpid(), under)
        _thread.ticket = number = _issue(own, folder, others, held)
    # What will be refused should be refused at once.
    if not others or all(_lack(each, caller, runtime) for each in scenarios):
        return
    most_ranks, memory, said = rank_limit(caller), memory_limit(scenario, caller, runtime), None
    while ahead := [ticket for place, ticket in others.items() if place < number and ticket.under == under]:
        if sum(ticket.ranks for ticket in (*ahead, own)) > most_ranks:
            scarce = "cores"
        elif memory and sum(ticket.memory_bytes for ticket in (*ahead, own)) > memory.bytes_to_plan_with:
            scarce = "memory"
        else:
            return
        pids = ", ".join(map(str, sorted({ticket.pid for ticket in ahead})[:8]))
        if (reason := f"waiting for {scarce}, behind {counted(len(ahead), 'run')} (pid {pids})") != said:
            tell(said := reason)
        time.sleep(_POLL_S)
        with _locked(folder):
            others = _live_tickets(folder)


class FurtherPlaces:
    """For the clusters that a run has beside its first. They never wait in the queue, and overtake no one in it."""

    def __init__(self, caller: Caller, first: Need) -> None:
        """For the thread that was admitted, if it was."""
        self._caller, self._first = caller, first
        self._first_ticket: int | None = getattr(_thread, "ticket", None)
        self._own: dict[int, Need] = {}

    def take(self, need: Need, most_ranks: float, most_bytes: float) -> contextlib.ExitStack | None:
        """A place to close, or None if it does not fit beside other runs' clusters. With none of those it does."""
        with contextlib.ExitStack() as held:
            # A queue that cannot be used holds up no first cluster either.
            with contextlib.suppress(OSError), _locked(folder := _queue_folder(self._caller)):
                tickets = _live_tickets(folder)
                under = _ancestor_among(tickets)
                self._own = {number: each for number, each in self._own.items() if number in tickets}
                mine = {self._first_ticket, *self._own}
                if others := [each for number, each in tickets.items() if number not in mine and each.under == under]:
                    needs = [*others, self._first, *self._own.values(), need]
                    if sum(x.ranks for x in needs) > most_ranks or sum(x.memory_bytes for x in needs) > most_bytes:
                        return None
                ticket = _Ticket(need.ranks, need.memory_bytes, os.getpid(), under)
                self._own[_issue(ticket, folder, tickets, held)] = need
            return held.pop_all()


def _ancestor_among(tickets: dict[int, _Ticket]) -> int | None:
    owners = {ticket.pid for ticket in tickets.values()} - {os.getpid()}
    return next((pid for pid in _ancestors() if pid in owners), None) if owners else None


def _issue(ticket: _Ticket, folder: Path, others: dict[int, _Ticket], held: contextlib.ExitStack) -> int:
    """Returns its place in the queue, which is locked meanwhile."""
    # A number that is never used again keeps a newcomer from taking the place of one who has left.
    number = max([time.time_ns(), *others]) + 1
    path = folder / f"{number}.ticket"
    file = held.enter_context(path.open("x"))
    held.callback(path.unlink, missing_ok=True)
    fcntl.flock(file, fcntl.LOCK_EX)
    json.dump(asdict(ticket), file)
    file.flush()
    return number


def _queue_folder(caller: Caller) -> Path:
    # Not TMPDIR, which differs between one user's terminals, CI jobs and ssh sessions.
    folder = caller.path(caller.variables.get("DISTLAB_QUEUE") or f"/tmp/distlab-queue-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's")
    return folder


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def _live_tickets(folder: Path) -> dict[int, _Ticket]:
    """By their place in the queue. A ticket that can be locked has lost its owner, and is removed."""
    tickets = {}
    for path in folder.glob("*.ticket"):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                tickets[int(path.stem)] = _Ticket(**json.load(file))
            else:
                path.unlink()
    return tickets


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0:
        yield pid
        pid = _parent_of(pid)


def _parent_of(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    # macOS has no /proc.
    with contextlib.suppress(OSError, ValueError):
        return int(subprocess.run(["ps", "-o", "ppid=", "-p", str(pid)], capture_output=True).stdout)
    return 0

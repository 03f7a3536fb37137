"""What a launcher is told, and what it may ask for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from distlab.cluster.connection import Connection
from distlab.cluster.tunnel import Tunnel
from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.codes import Identity
from distlab.protocol.events import Event
from distlab.scenario.model.declarations import LauncherTraits
from distlab.scenario.model.registry import launcher_class
from distlab.scenario.model.scenario import Job, Scenario

DEFAULT_MASTER_PORT = 29500


@dataclass
class Start:
    """A process for the lab to start. It is started again if its node restarts."""

    node: str
    argv: list[str]
    identity: Identity
    env: dict[str, str] = field(default_factory=dict)
    """The launcher's variables. The job's own `env` wins over them."""
    is_command: bool = True
    """It is the job's command, and so has `$NAME` replaced."""
    may_be_warm: bool = True
    cwd: str | None = None
    is_whole_env: bool = False
    """`env` is all that it gets, as when it inherits from a process in the cluster."""
    process: Process | None = None
    """Set by the lab once it runs."""


@dataclass
class Wait:
    """Holds back the starts that follow it."""

    what: str
    is_over: Callable[[], bool]


@dataclass(frozen=True)
class PlainStart:
    """A process as it is started where there is no lab, as in an exported Compose file."""

    node: str
    argv: list[str]
    env: dict[str, str]
    ready_line: str | None = None
    """For a server of the launcher's, which the job waits for: a regex for the line that says it is up."""


@dataclass(frozen=True)
class PreemptionPolicy:
    """How a job asks to be preempted. The fault's own `signal` and `grace` win."""

    signal: str = "TERM"
    grace_s: float = 30
    is_for_script: bool = False
    """Only the batch script gets that signal."""
    requeues: bool = True


@dataclass
class Layout:
    """Where a job runs, and what its launcher may use."""

    name: str
    scenario: Scenario
    ranks: dict[str, list[int]]
    """Each node's ranks, with rank 0's node first."""
    addresses: dict[str, str]
    hosts: dict[str, str]
    """How peers are told to reach each node: by its name, or by its address where names do not resolve."""
    gpus: dict[str, int]
    """How many GPUs, real or simulated, each node has."""
    python: str
    is_warm: bool
    history: History
    connection: Connection
    start: Callable[[Start], None]
    """Starts a process outside the order of `Launcher.launch`."""
    environment: Callable[[str], dict[str, str]] = lambda _: {}
    """The variables that the job's processes have on a node, before the launcher adds its own."""
    record: Callable[[Event], None] = lambda _: None
    """Adds an event of the launcher's own to the history."""
    restarts: int = 0
    """How often the job has been preempted and started again."""

    @property
    def job(self) -> Job:
        return self.scenario.jobs[self.name]

    @property
    def world(self) -> int:
        return sum(map(len, self.ranks.values()))

    @property
    def first_node(self) -> str:
        return next(iter(self.ranks))

    @property
    def master(self) -> dict[str, str]:
        defaults = {"MASTER_ADDR": self.hosts[self.first_node], "MASTER_PORT": str(DEFAULT_MASTER_PORT)}
        return {name: self.job.env.get(name, default) for name, default in defaults.items()}

    def shape_variables(self, node: str) -> dict[str, str]:
        """The names that people's own launch commands use for the cluster's shape."""
        numbers = {"NODE_RANK": list(self.ranks).index(node), "NNODES": len(self.ranks)}
        numbers["NPROC_PER_NODE"] = len(self.ranks[node])
        return {name: str(number) for name, number in numbers.items()} | self.master

    def host_list(self, before_count: str = " slots=", slots: int | None = None) -> str:
        """The text of a host file. By default a node has a slot for each rank."""
        return "".join(f"{self.hosts[node]}{before_count}{slots or len(own)}\n" for node, own in self.ranks.items())

    def each_rank(self) -> Iterator[tuple[int, str, int, int]]:
        """Every rank's node number, node, local rank and rank."""
        for node_rank, (node, ranks) in enumerate(self.ranks.items()):
            for local_rank, rank in enumerate(ranks):
                yield node_rank, node, local_rank, rank


class Launcher(ABC):
    traits: ClassVar[LauncherTraits] = LauncherTraits()
    """All that the rest of the lab knows of it. Nothing else tests its name."""
    probes: ClassVar[tuple[str, ...]] = ()
    """Modules whose `install()` runs at the start of each of the job's Python processes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abstractmethod
    def launch(self) -> Iterator[Start | Wait]:
        """The processes to start, in order."""

    def plain_starts(self) -> Iterator[PlainStart]:
        """What it starts, less the lab's own parts. Raises ScenarioError if the job cannot run without the lab."""
        for start in self.launch():
            if isinstance(start, Start):
                yield self.plain(start)

    def plain(self, start: Start) -> PlainStart:
        return PlainStart(start.node, start.argv, start.env)

    def plain_files(self) -> dict[str, str]:
        """The files that nodes need besides, by path. One with a bare name is a program on the PATH."""
        return {}

    def node_variables(self) -> dict[str, str]:
        """Settings that a cluster would have on every node, and so in each `ssh` session too."""
        return {}

    def forwarded_variables(self) -> dict[str, str] | None:
        """If it was the lab that chose to go through `ssh`: what sessions get, with the job's own `env` on top."""
        return None

    def on_output(self, process: Process, lines: list[str]) -> None:  # noqa: B027
        """One of the job's processes printed these lines."""

    def on_bytes(self, process: Process, data: bytes, is_error: bool) -> None:  # noqa: B027
        """The same as it was written. `is_error` only if the launcher gave stderr a pipe of its own."""

    def on_tick(self) -> None:  # noqa: B027
        """Called many times a second while the job runs."""

    def on_tunnel(self, tunnel: Tunnel) -> bool:
        """One of the job's processes called the lab. True if the call was for this launcher."""
        return False

    def preemption_policy(self) -> PreemptionPolicy:
        return PreemptionPolicy()

    def preemptible(self) -> list[Start] | None:
        """What a preemption ends, if the launcher can requeue that by itself. None means the whole job."""
        return None

    def requeue(self, was_requested: bool) -> bool:
        """What is `preemptible` has been ended. False if nothing is left to run."""
        return False

    def on_warning(self, have_ranks_had_sigterm: bool) -> None:  # noqa: B027
        """A preemption's grace has begun."""

    def is_finished(self, starts: list[Start]) -> bool:
        """Whether the job's ranks have ended. The launcher's own processes are not waited for."""
        ranks = [start.process for start in starts if start.identity["role"] in ("rank", "starter")]
        ranks += self.layout.history.ranks_of(self.layout.name)
        return all(process is not None and process.exit for process in ranks)

    def has_succeeded(self) -> bool:
        """Whether a job that has finished did its work, whatever became of the launcher's own processes."""
        history, name = self.layout.history, self.layout.name
        ranks = history.ranks_of(name, history.roster.last_attempt(name))
        return bool(ranks) and all(rank.exit and rank.exit.status == 0 for rank in ranks)

    def may_linger(self, process: Process) -> bool:
        """Whether a process that still listens after the job has ended is no leak of the job's."""
        return False

    def is_failing(self, starts: list[Start]) -> bool:
        """Whether something has gone wrong that nothing will put right."""
        history = self.layout.history
        return any(start.process and history.has_failed(start.process) for start in starts)


def have_all_ended(starts: list[Start]) -> bool:
    return all(start.process and start.process.exit for start in starts)


def make_launcher(layout: Layout) -> Launcher:
    launcher: Launcher = launcher_class(layout.job.launcher)(layout)
    return launcher

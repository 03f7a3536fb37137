"""What a runtime is asked for, and what it hands back."""

from __future__ import annotations

import ipaddress
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.nvidia import Gpu, local_gpus
from distlab.runtimes.scratch import Scratch

PACKAGE_FOLDER = Path(__file__).resolve().parent.parent
SUBNET, PREFIX_LENGTH = "10.77.0.0", 21
SHARED_MEMORY_BYTES = 16 << 30


@dataclass(frozen=True)
class System:
    """The programs that a node sees: the caller's own, or an image's."""

    python: str
    read_only: tuple[tuple[str, str], ...] = ()
    """Pairs of a path of the caller's and its place in the node."""
    links: tuple[tuple[str, str], ...] = ()
    """Pairs of a place in the node and the link's target, such as /bin and usr/bin."""
    import_path: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    image: str | None = None
    user: tuple[int, int] | None = None
    """The user and group that an image runs as."""
    faketime: str | None = None
    """Where an image has libfaketime, if it does."""

    @property
    def agent_variables(self) -> dict[str, str]:
        """The one variable that the lab's own processes get, since some Pythons do not start without it."""
        return {name: value for name, value in self.variables if name == "LD_LIBRARY_PATH"}


@dataclass(frozen=True)
class Build:
    dockerfile: str
    context: str
    arguments: tuple[tuple[str, str], ...] = ()
    left_out: tuple[str, ...] = ()
    """Folders that are no part of the context, whatever it ignores."""


class Unable(LabError):
    """The runtime cannot give a scenario one of its conditions or faults, and could run it without."""

    code = "not-allowed"


class NoFuse(Unable):
    code = "no-fuse"

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"the condition nfs cannot mount FUSE ({cause}); {advice}")


class NodeLost(LabError):
    """A node went away under the run, so what its peers then did says nothing of the job."""

    code = "node-lost"


class ImageChanged(LabError):
    """What was known of an image is out of date, and is now forgotten. Another try may work."""


class NeedsImage(LabError):
    """Nodes cannot run on the caller's own system here."""


@dataclass(frozen=True)
class Disk:
    """A writable folder: one for each node, or one for them all."""

    path: str
    seed: str | None = None
    """The caller's folder that it starts as, copy-on-write."""
    shared: bool = False
    hidden: tuple[str, ...] = ()
    """Paths in the seed, relative to it, that the disk starts without."""


@dataclass(frozen=True)
class Templates:
    """The warm interpreters that ranks are to be forked from."""

    argv: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    count: int
    apart: tuple[tuple[str, tuple[tuple[str, str], ...]], ...] = ()
    """The nodes that need one more, which starts with further variables. Their slots follow the others'."""

    def variables_of(self, node: str) -> dict[str, str]:
        return dict(self.variables + dict(self.apart).get(node, ()))

    def slots_of(self, node: str, nodes: tuple[str, ...]) -> list[int]:
        """Forks of one interpreter hash strings alike, so no cluster has fewer than two."""
        if node in (apart := [name for name, _ in self.apart]):
            return [self.count + apart.index(node)]
        return [nodes.index(node) % self.count] if len(nodes) > 1 else list(range(self.count))


@dataclass(frozen=True)
class Demands:
    """What a run asks of its nodes, for a runtime that must ask for it in turn."""

    ranks: tuple[int, ...] = ()
    """The most that each node has at once."""
    timeout_s: float = 0
    root_for: tuple[str, ...] = ()
    """In words, what changes a node's own files, such as those under /etc."""
    network_for: tuple[str, ...] = ()
    """And what reshapes its network."""


@dataclass(frozen=True)
class ClusterPlan:
    nodes: tuple[str, ...]
    system: System
    disks: tuple[Disk, ...]
    gpus: tuple[tuple[str, ...], ...] = ()
    """The handles of each node's GPUs, if any node gets one."""
    templates: Templates | None = None
    hostnames: dict[str, str] = field(default_factory=dict)
    """For the nodes that go by another name than the lab's for them."""
    shared_memory_bytes: dict[str, int] = field(default_factory=dict)
    """For the nodes whose /dev/shm has a size of its own."""
    has_fuse: bool = False
    """Its agents must be able to mount FUSE."""
    with_ipv6: frozenset[str] = frozenset()
    """The nodes whose links must allow IPv6."""
    demands: Demands = field(default=Demands(), compare=False)

    def hostname(self, node: str) -> str:
        return self.hostnames.get(node, node)


class Stream(Protocol):
    def read(self) -> bytes:
        """Blocks for the next bytes. Empty once the agent is gone, unless it raises NodeLost with the cause."""

    def write(self, data: bytes) -> None:
        """Raises TimeoutError if the agent has stopped reading."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Spread:
    """Nodes on several machines, each with a clock and a cgroup of its own."""

    machines: dict[str, str]
    addresses: dict[str, str]
    """Where they reach each other, whatever a condition or a fault does."""
    memory_advice: str


@dataclass
class Nodes:
    streams: dict[str, Stream]
    addresses: dict[str, str]
    remove: Callable[[], None]
    """Ends every process and removes all that was made."""
    unseeded: list[Disk] = field(default_factory=list)
    """Disks that start empty, and need a copy of their seed. Agents may name more in their greeting."""
    has_own_root: bool = False
    """The engine maps the nodes' root to the caller, so jobs run as root."""
    can_change_system: bool = True
    """Agents may write under /etc."""
    can_change_network: bool = True
    spread: Spread | None = None
    remarks: dict[str, str] = field(default_factory=dict)
    """What the run is to say of the nodes, by the kind of note."""


class Runtime(ABC):
    name: ClassVar[str]
    is_worth_reusing: ClassVar[bool] = False
    """Whether warm clusters cost so much to make that a lab keeps them for its next run."""
    fuse_advice: ClassVar[str]
    """How to get FUSE in this runtime's nodes."""
    schedules_gpus: ClassVar[bool] = False
    """It cannot list its GPUs, and finds as many as a plan has handles for."""
    announcement: str | None = None
    """What the user is told before it is first used."""

    @abstractmethod
    def __init__(self, caller: Caller) -> None:
        """Raises LabError if the runtime is not there for this caller."""

    @abstractmethod
    def start(self, plan: ClusterPlan, scratch: Scratch, tell: Callable[[str], None]) -> Nodes:
        """Raises LabError, with the cause and the cure, and then leaves nothing behind. `tell` hears of a wait."""

    def image_system(self, source: str | Build, tell: Callable[[str], None] = lambda _: None) -> System:
        """What the nodes see of an image. `tell` hears of it if that must be pulled or built first."""
        raise LabError("an image needs the docker or the kubernetes runtime")

    def gpus(self, system: System, caller: Caller, is_required: bool = False) -> list[Gpu]:
        """The GPUs that nodes can get. Raises LabError if there is a sign of some, but none can be used."""
        return local_gpus(caller)

    def abilities(self) -> str:
        """In words, found out with nothing made. Raises LabError if it can do nothing."""
        return "every condition and fault"

    def remove_leftovers(self) -> list[str]:
        """Removes what this user's dead runs left in the runtime, and names it."""
        return []

    def keep_warm(self, seconds: float) -> None:  # noqa: B027
        """From now on, warm interpreters are in a process that later labs find, until it has been idle so long."""

    @property
    def kept_by(self) -> list[int]:
        """The ids of such processes that this lab has used."""
        return []

    def end_kept(self) -> list[str]:
        """Ends what `--keep-warm` left of this user's, and names it."""
        return []

    def close(self) -> None:  # noqa: B027
        """Ends whatever the runtime keeps between clusters."""


def is_environment(path: str) -> bool:
    """Whether a folder is a virtual or conda environment, which is large and of no use in an image.

    Of one that is the project itself, it is the folder of its packages.
    """
    folder, name = os.path.split(path)
    if name.startswith("python3") and os.path.basename(folder) == "lib":
        path = os.path.dirname(folder)
    return os.path.isfile(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")


def node_addresses(subnet: str, nodes: tuple[str, ...]) -> dict[str, str]:
    first = ipaddress.IPv4Address(subnet) + 10
    return {node: str(first + index) for index, node in enumerate(nodes)}


def mount_order(plan: ClusterPlan) -> list[Disk | tuple[str, str]]:
    """Disks and read-only paths, each after whatever holds it."""
    mounts: list[Disk | tuple[str, str]] = [*plan.system.read_only, *plan.disks]
    return sorted(mounts, key=lambda mount: (mount.path if isinstance(mount, Disk) else mount[1]).count("/"))

"""`mpirun` and `mpiexec`, of Open MPI and of MPICH."""

from __future__ import annotations

import re

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.host_files import read_host_list
from distlab.launchers.commands.torchrun import TorchrunCommand

_RANKS = ("n", "np", "c")
_PER_NODE = ("N", "npernode", "ppn", "perhost")
_HOST_FILE = ("hostfile", "machinefile", "default-hostfile", "f")
_HOST_LIST = ("H", "host", "hosts")
# All nodes share this machine's cores, and have fewer sockets than the job expects.
_HARDWARE = (
    *("bind-to", "binding", "map-by", "rank-by", "rankfile", "rf", "npersocket", "pernode"),
    *("cpus-per-proc", "cpus-per-rank", "cpu-set", "cpu-list", "bind-to-core", "bind-to-socket"),
)
SHAPE_OPTIONS = (*_RANKS, *_PER_NODE, *_HOST_FILE, *_HOST_LIST)


class MpiCommand(LaunchCommand):
    names = ("mpirun", "mpiexec", "mpiexec.hydra", "mpirun.openmpi", "mpiexec.openmpi", "mpirun.mpich", "mpiexec.mpich")
    launchers = ("head", "mpirun")
    switches = (
        *("allow-run-as-root", "oversubscribe", "nooversubscribe", "use-hwthread-cpus", "pernode", "nolocal"),
        *("tag-output", "timestamp-output", "merge-stderr-to-stdout", "report-bindings", "display-map"),
        *("display-allocation", "noprefix", "q", "quiet", "v", "verbose", "l", "prepend-rank", "print-all-exitcodes"),
        *("genvall", "genvnone", "envall", "envnone", "disable-auto-cleanup", "enable-x", "disable-x"),
        *("bind-to-core", "bind-to-socket"),
    )
    pairs = ("mca", "gmca", "prtemca", "pmixmca", "genv", "env")

    @property
    def has_several_programs(self) -> bool:
        return ":" in self.rest

    @property
    def torchrun(self) -> TorchrunCommand | None:
        """What it runs, if it only serves to start one torchrun on each node."""
        length = TorchrunCommand.length_of_program(self.rest) if self.rest and not self.has_several_programs else 0
        return TorchrunCommand(self.rest[:length], self.rest[length:]) if length else None

    def asked_shape(self, files: NamedFiles) -> AskedShape:
        in_file = files.hosts(self.value(*_HOST_FILE))
        slots = read_host_list(self.value(*_HOST_LIST) or "") or in_file
        mapped = re.match(r"ppr:([1-9]\d{0,5}):node", self.value("map-by") or "")
        per_node = self.count(*_PER_NODE) or (int(mapped[1]) if mapped else 1 if self.has("pernode") else None)
        ranks = self.count(*_RANKS)
        if torchrun := self.torchrun:
            inner = torchrun.asked_shape(files)
            return AskedShape(inner.nodes or ranks, inner.ranks_per_node or 1, hosts=slots)
        if ranks and self.has_several_programs:
            following = MpiCommand(self.program, self.rest[self.rest.index(":") + 1 :])
            ranks += following.asked_shape(files).ranks or 1
        return AskedShape(ranks_per_node=per_node, ranks=ranks, hosts=slots)

    def fitted(self, ranks: int, nodes: int = 1) -> list[str]:
        """It names no hosts, so either MPI takes them from its own variable, in its own format."""
        by_node = ["--map-by", "node"] * ((self.value("map-by") or "").partition(":")[0] == "node")
        by_node += ["--rank-by", order] if (order := self.value("rank-by")) in ("node", "slot") and order else []
        if self.has_several_programs:
            return [*self.program, *self.words_without((*_HOST_FILE, *_HOST_LIST)), *self.rest]
        rest = self.rest
        if torchrun := self.torchrun:
            ranks, rest = nodes, torchrun.resized(nodes, max(1, ranks // nodes))
        return [
            *self.program,
            "-n",
            str(ranks),
            *by_node,
            *self.words_without((*SHAPE_OPTIONS, *_HARDWARE)),
            *rest,
        ]

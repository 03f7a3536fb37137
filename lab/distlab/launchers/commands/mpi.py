"""`mpirun` and `mpiexec`, of Open MPI and of MPICH."""

from __future__ import annotations

import re
from collections.abc import Callable

from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.host_files import Slots, read_host_list

_RANKS = ("n", "np", "c")
_PER_NODE = ("N", "npernode", "ppn", "perhost")
_HOST_FILE = ("hostfile", "machinefile", "default-hostfile", "f")
_HOST_LIST = ("H", "host", "hosts")
# All nodes share this machine's cores, and have fewer sockets than the job expects.
_HARDWARE = ("bind-to", "map-by", "npersocket", "cpus-per-proc", "cpus-per-rank", "cpu-set", "cpu-list", "pernode")
SHAPE_OPTIONS = (*_RANKS, *_PER_NODE, *_HOST_FILE, *_HOST_LIST)


class MpiCommand(LaunchCommand):
    names = ("mpirun", "mpiexec", "mpiexec.hydra", "mpirun.openmpi", "mpiexec.openmpi", "mpirun.mpich", "mpiexec.mpich")
    launchers = ("head", "mpirun")
    switches = (
        *("allow-run-as-root", "oversubscribe", "nooversubscribe", "use-hwthread-cpus", "pernode", "nolocal"),
        *("tag-output", "timestamp-output", "merge-stderr-to-stdout", "report-bindings", "display-map"),
        *("display-allocation", "noprefix", "q", "quiet", "v", "verbose", "l", "prepend-rank", "print-all-exitcodes"),
        *("genvall", "genvnone", "envall", "envnone", "disable-auto-cleanup", "enable-x", "disable-x"),
    )
    pairs = ("mca", "gmca", "prtemca", "pmixmca", "genv", "env")

    @property
    def has_several_programs(self) -> bool:
        return ":" in self.rest

    def asked_shape(self, read_hosts: Callable[[str], Slots]) -> AskedShape:
        file = self.value(*_HOST_FILE)
        in_file = read_hosts(file) if file else {}
        slots = read_host_list(self.value(*_HOST_LIST) or "") or in_file
        mapped = re.match(r"ppr:([1-9]\d{0,5}):node", self.value("map-by") or "")
        per_node = self.count(*_PER_NODE) or (int(mapped[1]) if mapped else 1 if self.has("pernode") else None)
        ranks = self.count(*_RANKS)
        if ranks and self.has_several_programs:
            following = MpiCommand(self.program, self.rest[self.rest.index(":") + 1 :])
            ranks += following.asked_shape(read_hosts).ranks or 1
        return AskedShape(ranks_per_node=per_node, ranks=ranks, slots=list(slots.values()))

    def fitted(self, ranks: int) -> list[str]:
        """It names no hosts, so either MPI takes them from its own variable, in its own format."""
        by_node = ["--map-by", "node"] * (self.value("map-by") == "node")
        if self.has_several_programs:
            return [*self.program, *self.words_without((*_HOST_FILE, *_HOST_LIST)), *self.rest]
        return [
            *self.program,
            "-n",
            str(ranks),
            *by_node,
            *self.words_without((*SHAPE_OPTIONS, *_HARDWARE)),
            *self.rest,
        ]

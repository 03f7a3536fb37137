"""The real torchrun on each node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distlab.agent.places import kit_command
from distlab.launchers.base import Launcher, Layout, Start


class TorchrunLauncher(Launcher):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._options = {name.lstrip("-").replace("_", "-"): value for name, value in layout.job.options.items()}

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        # Where the lab forks the rank itself, or cannot trace it, torchrun's child only stands in for it.
        mode = "warm" if layout.is_warm else "exec" if layout.history.run.watched else "cold"
        shim = [*kit_command(layout.python, "distlab.probe.rank_shim"), mode, *layout.job.argv]
        for node_rank, node in enumerate(layout.ranks):
            flags = _as_flags(self._defaults(node_rank, node) | self._options)
            argv = [layout.python, "-m", "distlab.probe.torchrun", *flags, "--no-python", *shim]
            yield Start(node, argv, {"role": "launcher"}, {"DISTLAB_OWN_TORCHRUN": "1"}, is_command=False)

    def _defaults(self, node_rank: int, node: str) -> dict[str, Any]:
        layout = self.layout
        host, port = layout.master["MASTER_ADDR"], layout.master["MASTER_PORT"]
        flags: dict[str, Any] = {"nnodes": len(layout.ranks), "nproc-per-node": len(layout.ranks[node])}
        if self._options.get("rdzv-backend", "static") == "static":
            return flags | {"node-rank": node_rank, "master-addr": host, "master-port": port}
        lowest = min(layout.ranks, key=lambda name: (len(name), name))
        if node == layout.first_node != lowest:
            # c10d ranks nodes by what they call themselves, and an address sorts before any name.
            flags["local-addr"] = layout.addresses[node]
        host = layout.job.env.get("MASTER_ADDR", layout.hosts[lowest])
        return flags | {"rdzv-endpoint": f"{host}:{port}", "rdzv-id": layout.name}

    def is_finished(self, starts: list[Start]) -> bool:
        history, name = self.layout.history, self.layout.name
        if all(start.process and start.process.exit for start in starts):
            return True
        ranks = history.ranks_of(name, attempt=history.roster.last_attempt(name))
        world = next((rank.identity.world for rank in ranks if rank.identity and rank.identity.world), None)
        launched = [rank for rank in ranks if rank.role == "rank"]
        # A rank that a fault killed is still to be restarted, unless its torchrun died with it.
        is_done = [
            rank.exit and (rank.exit.status == 0 or (history.was_killed(rank) and rank.lineage()[-1].exit))
            for rank in launched
        ]
        has_success = any(rank.exit and rank.exit.status == 0 for rank in launched)
        return len(launched) == world and all(is_done) and has_success

    def is_failing(self, starts: list[Start]) -> bool:
        history, name = self.layout.history, self.layout.name
        may_restart = int(self._options.get("max-restarts", 0)) > 0
        return super().is_failing(starts) or (not may_restart and any(map(history.has_failed, history.ranks_of(name))))


def _as_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if isinstance(value, dict):
            value = ",".join(f"{key}={each}" for key, each in value.items())
        if value is True:
            flags.append(f"--{name}")
        elif value is not False and value is not None:
            flags.append(f"--{name}={value}")
    return flags

"""The real torchrun on each node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distlab.launchers.base import Launcher, Layout, PlainStart, Start, have_all_ended
from distlab.launchers.commands.prefix import variables_on
from distlab.launchers.commands.reading import read_command, refuse_a_second_launcher
from distlab.launchers.commands.torchrun import TorchrunCommand
from distlab.protocol.addresses import bracketed
from distlab.protocol.node_paths import kit_command
from distlab.protocol.variables import expand_variables
from distlab.scenario.model.declarations import LauncherTraits, option_name

_COMMAND_FLAGS = ("m", "module", "no-python", "run-path")
# A rank's own variables, such as $LOCAL_RANK, exist only once torchrun has started it.
_EXPAND = "import os, sys; a = [*map(os.path.expandvars, sys.argv[1:])]; os.execvp(a[0], a)"


class TorchrunLauncher(Launcher):
    traits = LauncherTraits(
        world_size="from-launcher",
        sets_torch_variables=True,
        may_leave_nodes_out=True,
        shape_options=("nnodes", "nproc-per-node", "node-rank"),
        place_options=("rdzv-endpoint", "master-addr", "local-addr"),
        means_torch=True,
        processes_per_node=1,
        check_job=refuse_a_second_launcher,
    )

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._options = {option_name(name): value for name, value in layout.job.options.items() if value is not None}
        argv = layout.job.argv
        self._variables: dict[str, str] = {}
        if isinstance(typed := read_command(argv), TorchrunCommand):
            argv, self._options = typed.rest, typed.fitted_options(len(layout.ranks)) | self._options
            self._variables = typed.variables
            if typed.passes_local_rank:
                argv = [argv[0], "--local-rank=$LOCAL_RANK", *argv[1:]]
        # The lab's shim is what torchrun starts, so it is for the lab to honour the flags about the command.
        modes = {name for name in _COMMAND_FLAGS if _is_on(self._options.pop(name, None))}
        self._command = _rank_command(argv, modes)
        # torchrun also takes each flag from a variable, which a default on its command line would overrule.
        variables = {name[4:]: value for name, value in layout.job.env.items() if name.startswith("PET_")}
        self._chosen = {option_name(name.lower()): value for name, value in variables.items()} | self._options
        self._may_restart = _is_on(self._chosen.get("max-restarts"))
        self._is_standalone = _is_on(self._chosen.get("standalone"))
        self._is_elastic = self._may_restart or ":" in str(self._chosen.get("nnodes"))

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        # Where the lab forks the rank itself, or cannot trace it, torchrun's child only stands in for it.
        mode = "warm" if layout.is_warm else "exec" if layout.history.run.watched else "cold"
        shim = [*kit_command(layout.python, "distlab.probe.torch.rank_shim"), mode, *self._command]
        for each in self._on_each_node("distlab.probe.torch.torchrun", shim):
            env = each.env | {"DISTLAB_OWN_TORCHRUN": "1"}
            yield Start(each.node, each.argv, {"role": "launcher"}, env, is_command=False)

    def plain_starts(self) -> Iterator[PlainStart]:
        expander = [self.layout.python, "-c", _EXPAND] if any("$" in word for word in self._command) else []
        return self._on_each_node("torch.distributed.run", [*expander, *self._command])

    def _on_each_node(self, module: str, command: list[str]) -> Iterator[PlainStart]:
        # A store that outlives an attempt hands the next one the addresses of ranks that are dead.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if self._is_elastic else {}
        for node_rank, node in enumerate(self.layout.ranks):
            variables = self.layout.shape_variables(node) | self.layout.job.env
            flags = [expand_variables(flag, variables) for flag in _as_flags(self._flags(node_rank, node))]
            typed = variables_on(node, self._variables, self.layout)
            yield PlainStart(node, [self.layout.python, "-m", module, *flags, "--no-python", *command], typed | env)

    def _flags(self, node_rank: int, node: str) -> dict[str, Any]:
        defaults = self._defaults(node_rank, node)
        flags = {name: value for name, value in defaults.items() if name not in self._chosen} | self._options
        if "rdzv-conf" in defaults and "rdzv-conf" in self._chosen:
            # Of two values for one setting, torchrun keeps the later.
            settings = (defaults["rdzv-conf"], self._chosen["rdzv-conf"])
            flags["rdzv-conf"] = ",".join(filter(None, map(_spell, settings)))
        return flags

    def _defaults(self, node_rank: int, node: str) -> dict[str, Any]:
        layout = self.layout
        flags: dict[str, Any] = {"nproc-per-node": len(layout.ranks[node])}
        if self._is_standalone:
            return flags
        flags["nnodes"] = len(layout.ranks)
        # The static rendezvous has one store for all attempts, and never tells a node that the others restart.
        backend = self._chosen.get("rdzv-backend", "c10d" if self._is_elastic else "static")
        port = self._chosen.get("master-port", layout.master["MASTER_PORT"])
        if backend == "static":
            return flags | {
                "node-rank": node_rank,
                "master-addr": bracketed(layout.master["MASTER_ADDR"]),
                "master-port": port,
            }
        meeting_node = min(layout.ranks, key=lambda name: (len(name), name))
        host = self._chosen.get("master-addr", layout.job.env.get("MASTER_ADDR"))
        if backend == "c10d" and host is None and "rdzv-endpoint" not in self._chosen:
            # Left to guess from its own name, a node with an odd hosts file does not know that it is meant.
            flags["rdzv-conf"] = {"is_host": int(node == meeting_node)}
        endpoint = f"{bracketed(str(host or layout.hosts[meeting_node]))}:{port}"
        rendezvous = {"rdzv-backend": backend, "rdzv-endpoint": endpoint, "rdzv-id": layout.name}
        return flags | rendezvous | {"local-addr": self._own_address(node)}

    def _own_address(self, node: str) -> str:
        """c10d gives rank 0 to the node whose address sorts first: digits before a colon, and that before names."""
        layout = self.layout
        first, host = layout.first_node, layout.hosts[node]
        if min(layout.ranks, key=layout.hosts.__getitem__) == first:
            return host
        if node == first:
            return layout.addresses[node]
        return f"::ffff:{host}" if host == layout.addresses[node] else host

    def is_finished(self, starts: list[Start]) -> bool:
        history, name = self.layout.history, self.layout.name
        if have_all_ended(starts):
            return True
        if self._is_standalone:
            # Each node has a world of its own, and its torchrun ends with it.
            return False
        ranks = history.ranks_of(name, history.roster.last_attempt(name))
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
        history = self.layout.history
        has_lost_a_rank = not self._may_restart and any(map(history.has_failed, history.ranks_of(self.layout.name)))
        return super().is_failing(starts) or has_lost_a_rank


def _rank_command(argv: list[str], modes: set[str]) -> list[str]:
    """Like torchrun, takes a script or a module's name with no `python` before it."""
    if modes & {"m", "module"}:
        return ["python", "-m", *argv]
    is_script = "run-path" in modes or "no-python" not in modes
    return ["python", *argv] if is_script and argv[0].endswith(".py") else argv


def _is_on(value: Any) -> bool:
    return str(value) not in ("None", "False", "0")


def _spell(value: Any) -> str:
    return ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else str(value)


def _as_flags(options: dict[str, Any]) -> list[str]:
    given = {name: value for name, value in options.items() if value is not False}
    return [f"--{name}" if value is True else f"--{name}={_spell(value)}" for name, value in given.items()]

"""A real Ray head and workers. The command is the driver."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from typing import Any

from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, PlainStart, Start, Wait
from distlab.protocol.addresses import endpoint
from distlab.scenario.model.declarations import LauncherTraits, option_name

_DEFAULT_PORT = 6379
_STARTED = "Ray runtime started"
_HEAD_ONLY = (
    "port",
    "include-dashboard",
    "dashboard-host",
    "dashboard-port",
    "ray-client-server-port",
    "redis-shard-ports",
    "autoscaling-config",
    "no-monitor",
    "system-config",
)


class RayLauncher(Launcher):
    # Ray Train chooses its own number of workers.
    traits = LauncherTraits(world_size="any", has_open_ranks=True, node_megabytes=(200, 900))
    probes = ("distlab.probe.ray.driver", "distlab.probe.ray.worker")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._options = {option_name(name): value for name, value in layout.job.options.items()}
        self._port = self._options.get("port") or _DEFAULT_PORT
        self._address = endpoint(layout.addresses[layout.first_node], self._port)
        self._joined: set[str] = set()

    def launch(self) -> Iterator[Start | Wait]:
        layout = self.layout
        env = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
        if self._options.get("include-dashboard"):
            env["DISTLAB_RAY_DASHBOARD"] = "1"
        for node in layout.ranks:
            argv = [layout.python, "-m", "distlab.probe.ray.node", json.dumps(self._flags(node))]
            yield Start(node, argv, {"role": "launcher"}, env, is_command=False, may_be_warm=False)
        yield Wait("every node to join the Ray cluster", lambda: self._joined >= set(layout.ranks))
        driver_env = env | {"RAY_ADDRESS": self._address}
        yield Start(layout.first_node, layout.job.argv, {"role": "rank", "rank": 0}, driver_env)

    def _flags(self, node: str) -> dict[str, Any]:
        layout = self.layout
        flags = {
            "node-ip-address": layout.addresses[node],
            # Ray packs work onto as few nodes as it can, so spare CPUs would leave the other nodes untested.
            "num-cpus": len(layout.ranks[node]),
            "num-gpus": layout.gpus.get(node, 0),
            # Left alone, each node would claim a third of the memory that all of them share.
            "object-store-memory": 1 << 30,
            # The kernel chooses, so that Ray's own ports are never taken for the job's fixed ones.
            "min-worker-port": 0,
            "max-worker-port": 0,
            # Each worker's output goes to its own log, and not through the driver's.
            "include-log-monitor": False,
        }
        if self._options.keys() & {"min-worker-port", "max-worker-port"}:
            del flags["min-worker-port"], flags["max-worker-port"]
        if node != layout.first_node:
            shared = {name: value for name, value in self._options.items() if name not in _HEAD_ONLY}
            return flags | shared | {"address": self._address}
        head = {"include-dashboard": False, "no-monitor": True}
        return flags | head | self._options | {"head": True, "port": self._port}

    def plain(self, start: Start) -> PlainStart:
        # A file that is passed around can hold no secret, and the network leads nowhere.
        env = start.env | {"RAY_AUTH_TOKEN": "0" * 64}
        if start.is_command:
            return PlainStart(start.node, start.argv, env)
        return PlainStart(start.node, _ray_start(self._flags(start.node)), env, ready_line=_STARTED)

    def plain_files(self) -> dict[str, str]:
        # Without this file, Ray asks the clouds' metadata services where it runs.
        return {f"{self.layout.history.run.home}/ray_bootstrap_config.yaml": "{}\n"}

    def on_output(self, process: Process, lines: list[str]) -> None:
        if process.role == "launcher" and any(_STARTED in line for line in lines):
            self._joined.add(process.node)

    def is_failing(self, starts: list[Start]) -> bool:
        """Once the driver runs, it is for the driver to survive the loss of any node but the head."""
        has_driver = any(start.identity["role"] == "rank" for start in starts)
        return super().is_failing([each for each in starts if not has_driver or each.node == self.layout.first_node])

    def may_linger(self, process: Process) -> bool:
        """Workers are the cluster's, which outlives the driver."""
        return process.lineage()[-1].role == "launcher"


def _ray_start(flags: dict[str, Any]) -> list[str]:
    argv = ["ray", "start", "--block"]
    for name, value in flags.items():
        if name == "labels" and isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        if isinstance(value, bool) and not name.startswith("include-"):
            argv += [f"--{name}"] if value else []
        elif isinstance(value, list):
            argv.append(f"--{name}={','.join(map(str, value))}")
        elif value is not None:
            argv.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return argv

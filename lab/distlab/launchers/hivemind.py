"""One hivemind peer per rank, and a DHT root for them to meet through."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, PlainStart, Start, Wait
from distlab.launchers.env import EnvLauncher
from distlab.scenario.model.declarations import LauncherTraits

_VARIABLE = "INITIAL_PEERS"
_ANNOUNCEMENT = re.compile(r"the DHT's root is at (/.+)")
_ADDRESS_LISTS = ("host_maddrs", "announce_maddrs", "initial_peers", "trusted_relays")
_PLAIN_ROOT = (
    "import hivemind, json, sys; dht = hivemind.DHT(**json.loads(sys.argv[1]), start=True); "
    'print("root at", *dht.get_visible_maddrs()); dht.join()'
)


class HivemindLauncher(Launcher):
    traits = LauncherTraits(world_size="any", means_torch=True)

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._root = Start(layout.first_node, self._root_command(port=0), {"role": "launcher"}, is_command=False)
        self._root_address: str | None = None

    def launch(self) -> Iterator[Start | Wait]:
        variables = {}
        if not self._has_own_root():
            yield self._root
            yield Wait("the DHT's root", lambda: self._root_address is not None)
            variables[_VARIABLE] = str(self._root_address)
        for peer in EnvLauncher(self.layout).launch():
            peer.env |= variables
            yield peer

    def _has_own_root(self) -> bool:
        job, jobs = self.layout.job, self.layout.scenario.jobs
        named = [*job.env, *job.pass_env]
        while job.after:
            job = jobs[job.after]
            named += re.compile(job.ready.output).groupindex if job.ready and job.ready.output else []
        return _VARIABLE in named

    def _root_command(self, port: int) -> list[str]:
        layout = self.layout
        address = layout.addresses[layout.first_node]
        options: dict[str, Any] = {
            "host_maddrs": f"/ip{6 if ':' in address else 4}/{address}/tcp/{port}",
            "identity_path": f"/tmp/distlab-{layout.name}-root.id",
            # There is no router to ask for a port.
            "nat_port_map": False,
            # All nodes share this machine's cores, and the defaults are short for a busy one.
            "startup_timeout": 120,
        } | {name.lstrip("-").replace("-", "_"): value for name, value in layout.job.options.items()}
        options |= {name: options[name].split() for name in _ADDRESS_LISTS if isinstance(options.get(name), str)}
        return [layout.python, "-m", "distlab.probe.hivemind_root", json.dumps(options)]

    def plain(self, start: Start) -> PlainStart:
        if start is self._root:
            argv = [self.layout.python, "-c", _PLAIN_ROOT, start.argv[-1]]
            return PlainStart(start.node, argv, start.env, ready_line=rf"root at (?P<{_VARIABLE}>\S+)")
        return PlainStart(start.node, start.argv, {name: each for name, each in start.env.items() if name != _VARIABLE})

    def on_output(self, process: Process, lines: list[str]) -> None:
        if self._root_address is None and process.role == "launcher":
            if found := next(filter(None, map(_ANNOUNCEMENT.match, lines)), None):
                addresses = found[1].split()
                self._root_address = next((each for each in addresses if "/127." not in each), addresses[0])
                if port := re.search(r"/tcp/(\d+)", self._root_address):
                    # If its node restarts, the root comes back at the address that the peers were given.
                    self._root.argv = self._root_command(int(port[1]))

    def may_linger(self, process: Process) -> bool:
        """hivemind's daemon outlives a peer that skips `shutdown()`, and stops by itself once it is idle."""
        return posixpath.basename("".join(process.argv[:1])) == "p2pd"

"""One hivemind peer per rank, and a DHT root for them to meet through."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from distlab.history.roster import Process
from distlab.launchers.base import Launcher, Layout, Start, Wait
from distlab.launchers.env import EnvLauncher

_VARIABLE = "INITIAL_PEERS"
_MULTIADDRESS = re.compile(r"/(?:ip|dns)[46]?/\S+/p2p/\w+")


class HivemindLauncher(Launcher):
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
        options = {
            "host_maddrs": f"/ip4/{layout.addresses[layout.first_node]}/tcp/{port}",
            "identity_path": f"/tmp/distlab-{layout.name}-root.id",
        } | {name.lstrip("-").replace("-", "_"): value for name, value in layout.job.options.items()}
        argv = [layout.python, "-m", "hivemind.hivemind_cli.run_dht"]
        for name, value in options.items():
            if value is not False and value is not None:
                values = [] if value is True else value if isinstance(value, list) else [value]
                argv += [f"--{name}", *map(str, values)]
        return argv

    def on_output(self, process: Process, lines: list[str]) -> None:
        if self._root_address is None and process.role == "launcher":
            advice = (line.partition("--initial_peers")[2] for line in lines)
            if found := next(filter(None, map(_MULTIADDRESS.search, advice)), None):
                self._root_address = found[0]
                if port := re.search(r"/tcp/(\d+)", found[0]):
                    # If its node restarts, the root comes back at the address that the peers were given.
                    self._root.argv = self._root_command(int(port[1]))

    def may_linger(self, process: Process) -> bool:
        """hivemind's daemon outlives a peer that skips `shutdown()`, and stops by itself once it is idle."""
        return posixpath.basename("".join(process.argv[:1])) == "p2pd"

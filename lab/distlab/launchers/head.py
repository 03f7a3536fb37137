"""The command once, on the first node, from which it reaches the others through `ssh`."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.errors import ScenarioError
from distlab.launchers.base import Launcher, PlainStart, Start
from distlab.protocol.node_paths import RUN
from distlab.protocol.requests import WriteText
from distlab.scenario.model.declarations import LauncherTraits


class HeadLauncher(Launcher):
    traits = LauncherTraits(world_size="from-launcher", fixes_shape=True)

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        path = f"{RUN}/hosts/{layout.name}"
        text = "".join(f"{layout.hosts[node]} slots={len(ranks)}\n" for node, ranks in layout.ranks.items())
        layout.connection.tell(layout.first_node, WriteText(path=path, text=text))
        yield Start(layout.first_node, layout.job.argv, {"role": "launcher"}, {"HOSTFILE": path})

    def plain_starts(self) -> Iterator[PlainStart]:
        raise ScenarioError(f"job {self.layout.name} starts its ranks through ssh, which only the lab's nodes have")

    def is_finished(self, starts: list[Start]) -> bool:
        return all(start.process and start.process.exit for start in starts)

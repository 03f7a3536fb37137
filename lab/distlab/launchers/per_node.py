"""The command once per node, for scripts that start their own ranks."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, Start
from distlab.scenario.model.declarations import LauncherTraits


class PerNodeLauncher(Launcher):
    traits = LauncherTraits(command_starts_ranks=True)

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        for node, ranks in layout.ranks.items():
            yield Start(node, layout.job.argv, {"role": "starter", "rank": ranks[0]}, layout.shape_variables(node))

"""One process per rank, with the variables that torchrun would set."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, Start
from distlab.scenario.model.declarations import LauncherTraits


class EnvLauncher(Launcher):
    traits = LauncherTraits(sets_torch_variables=True)

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        for node_rank, node, local_rank, rank in layout.each_rank():
            numbers = {
                "RANK": rank,
                "LOCAL_RANK": local_rank,
                "WORLD_SIZE": layout.world,
                "LOCAL_WORLD_SIZE": len(layout.ranks[node]),
                "GROUP_RANK": node_rank,
                "GROUP_WORLD_SIZE": len(layout.ranks),
                "ROLE_RANK": rank,
                "ROLE_WORLD_SIZE": layout.world,
                "TORCHELASTIC_RESTART_COUNT": 0,
                "TORCHELASTIC_MAX_RESTARTS": 0,
            }
            env = {name: str(number) for name, number in numbers.items()} | layout.master
            env |= {"ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
            yield Start(node, layout.job.argv, {"role": "rank", "rank": rank, "local_rank": local_rank}, env)

"""One process per rank, with the variables that srun sets and no others."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, Start
from distlab.launchers.slurm_allocation import Allocation


class SlurmLauncher(Launcher):
    has_programs = True

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        allocation = Allocation(layout, layout.name)
        allocation.install("scontrol")
        counts = {node: len(ranks) for node, ranks in layout.ranks.items()}
        common = allocation.job_variables(counts) | {"SLURM_NTASKS_PER_NODE": str(max(counts.values()))}
        for _, node, local_rank, rank in layout.each_rank():
            env = common | allocation.task_variables(0, layout.ranks, node, rank, layout.first_node)
            yield Start(node, layout.job.argv, {"role": "rank", "rank": rank, "local_rank": local_rank}, env)

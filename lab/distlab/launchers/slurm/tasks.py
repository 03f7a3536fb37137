"""One process per rank, with the variables that srun sets and no others."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, Start
from distlab.launchers.slurm.allocation import PROBES, Allocation


class SlurmLauncher(Launcher):
    probes = PROBES

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        tasks = [len(ranks) for ranks in layout.ranks.values()]
        gpus = [layout.gpus.get(node, 0) for node in layout.ranks]
        allocation = Allocation(layout, layout.name, tasks, gpus, {"ntasks-per-node": str(max(tasks))})
        allocation.install("scontrol")
        common = allocation.job_variables()
        for _, node, local_rank, rank in layout.each_rank():
            env = common | allocation.task_variables(0, layout.ranks, node, rank, layout.first_node)
            identity = {"role": "rank", "rank": rank, "local_rank": local_rank}
            yield allocation.start_of(node, layout.job.argv, identity, env)

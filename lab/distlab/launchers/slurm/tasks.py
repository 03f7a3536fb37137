"""One process per rank, with the variables that srun sets and no others."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.launchers.base import Launcher, PlainStart, Start
from distlab.launchers.slurm.allocation import PROBES, Allocation
from distlab.protocol.codes import Identity

_OF_THE_CALLER = ("SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID")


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
            identity: Identity = {"role": "rank", "rank": rank, "local_rank": local_rank}
            yield allocation.start_of(node, layout.job.argv, identity, env)

    def plain(self, start: Start) -> PlainStart:
        env = {name: value for name, value in start.env.items() if name not in _OF_THE_CALLER}
        return PlainStart(start.node, self.layout.job.argv, env)

    def plain_files(self) -> dict[str, str]:
        listing = f"printf '%s\\n' {' '.join(self.layout.ranks)}"
        return {"scontrol": f'#!/bin/sh\ncase "$*" in *hostn*) {listing};; *) exit 1;; esac\n'}

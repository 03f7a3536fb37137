"""One process per rank, with the variables that srun sets and no others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from distlab.launchers.base import PlainStart, Start
from distlab.launchers.slurm.controller import WithSlurm
from distlab.launchers.slurm.placement import Share
from distlab.launchers.slurm.shape import Shape
from distlab.launchers.slurm.submission import Submission
from distlab.protocol.codes import Identity

_OF_THIS_RUN = ("SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID", "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME")


class SlurmLauncher(WithSlurm):
    lacks: ClassVar[dict[str, str]] = {
        program: f"`{program}` inside the slurm launcher, whose command is what one task runs"
        for program in ("sbatch", "scancel", "srun")
    }

    def launch(self) -> Iterator[Start]:
        layout = self.layout
        tasks = [len(ranks) for ranks in layout.ranks.values()]
        shape = Shape(tasks, [layout.gpus.get(node, 0) for node in layout.ranks])
        flags = {"ntasks-per-node": str(max(tasks)), "job-name": layout.name}
        self.spool.install()
        (job,) = self.queue.submit(Submission(None, flags, shape, tasks, layout.scenario.project))
        job.restarts = layout.restarts
        allocation = job.begin(list(layout.ranks))
        shares = {
            node: Share(ranks, len(ranks), list(range(layout.gpus.get(node, 0))))
            for node, ranks in layout.ranks.items()
        }
        for _, node, local_rank, rank in layout.each_rank():
            own = allocation.task_variables(0, shares, node, rank, shares[node].gpus, layout.first_node)
            identity: Identity = {"role": "rank", "rank": rank, "local_rank": local_rank}
            yield self.spool.start_of(node, layout.job.argv, identity, job.variables() | own)

    def plain(self, start: Start) -> PlainStart:
        env = {name: value for name, value in start.env.items() if name not in _OF_THIS_RUN}
        return PlainStart(start.node, self.layout.job.argv, env)

    def plain_files(self) -> dict[str, str]:
        listing = f"printf '%s\\n' {' '.join(self.layout.ranks)}"
        return {"scontrol": f'#!/bin/sh\ncase "$*" in *hostn*) {listing};; *) exit 1;; esac\n'}

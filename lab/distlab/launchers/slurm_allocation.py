"""A job's nodes as Slurm would describe them: its variables and its programs."""

from __future__ import annotations

import os
import shlex

from distlab.agent.places import BIN, kit_command
from distlab.cluster.node_settings import user_name
from distlab.launchers.base import Layout
from distlab.probe.slurm.hostlist import compress, compress_counts

FIRST_JOB_ID = 1001


class Allocation:
    def __init__(self, layout: Layout, name: str, cpus_per_task: int = 1) -> None:
        self._layout = layout
        self.name = name
        self.nodes = list(layout.ranks)
        self.job_id = FIRST_JOB_ID + list(layout.scenario.jobs).index(layout.name)
        self._cpus_per_task = cpus_per_task

    def install(self, *programs: str) -> None:
        """Puts those modules of `probe.slurm` on every node's PATH."""
        for program in programs:
            command = shlex.join(kit_command(self._layout.python, f"distlab.probe.slurm.{program}"))
            self.install_script(program, f'exec {command} "$@"')

    def install_script(self, name: str, body: str) -> None:
        self._layout.connection.ask_all(self.nodes, "write", path=f"{BIN}/{name}", text=f"#!/bin/sh\n{body}\n")

    def job_variables(self, tasks: dict[str, int]) -> dict[str, str]:
        """What is the same on every node, given each node's count of tasks."""
        layout = self._layout
        nodelist = compress(layout.hosts[node] for node in self.nodes)
        variables = {
            "SLURM_CLUSTER_NAME": "distlab",
            "SLURM_JOB_ID": self.job_id,
            "SLURM_JOBID": self.job_id,
            "SLURM_JOB_NAME": self.name,
            "SLURM_JOB_PARTITION": "distlab",
            "SLURM_JOB_USER": user_name(),
            "SLURM_JOB_UID": os.getuid(),
            "SLURM_JOB_GID": os.getgid(),
            "SLURM_JOB_NODELIST": nodelist,
            "SLURM_NODELIST": nodelist,
            "SLURM_JOB_NUM_NODES": len(self.nodes),
            "SLURM_NNODES": len(self.nodes),
            "SLURM_JOB_CPUS_PER_NODE": compress_counts(map(self._cpus, self.nodes)),
            "SLURM_TASKS_PER_NODE": compress_counts(tasks.values()),
            "SLURM_PRIO_PROCESS": 0,
            "SLURM_SUBMIT_DIR": layout.scenario.project,
            "SLURM_SUBMIT_HOST": layout.hosts[self.nodes[0]],
        }
        return _as_text(variables)

    def node_variables(self, node: str) -> dict[str, str]:
        layout = self._layout
        variables: dict[str, object] = {
            "SLURMD_NODENAME": layout.hosts[node],
            "SLURM_TOPOLOGY_ADDR": layout.hosts[node],
            "SLURM_TOPOLOGY_ADDR_PATTERN": "node",
            "SLURM_CPUS_ON_NODE": self._cpus(node),
        }
        if count := layout.gpus.get(node, 0):
            variables["SLURM_GPUS_ON_NODE"] = count
            # Real GPUs are already chosen for the node, perhaps through this very variable.
            if layout.history.run.gpus == "simulated":
                variables["CUDA_VISIBLE_DEVICES"] = self.gpu_list(node)
        return _as_text(variables)

    def gpu_list(self, node: str) -> str:
        return ",".join(map(str, range(self._layout.gpus.get(node, 0))))

    def task_variables(
        self, step: int, tasks: dict[str, list[int]], node: str, task: int, caller: str
    ) -> dict[str, str]:
        """What srun, run on the node `caller`, adds for one of a step's tasks."""
        layout = self._layout
        total, counts = sum(map(len, tasks.values())), compress_counts(map(len, tasks.values()))
        variables: dict[str, object] = {
            "SLURM_STEP_ID": step,
            "SLURM_STEPID": step,
            "SLURM_STEP_NODELIST": compress(layout.hosts[each] for each in tasks),
            "SLURM_STEP_NUM_NODES": len(tasks),
            "SLURM_STEP_NUM_TASKS": total,
            "SLURM_STEP_TASKS_PER_NODE": counts,
            "SLURM_TASKS_PER_NODE": counts,
            "SLURM_NNODES": len(tasks),
            "SLURM_NTASKS": total,
            "SLURM_NPROCS": total,
            "SLURM_NODEID": list(tasks).index(node),
            "SLURM_PROCID": task,
            "SLURM_LOCALID": tasks[node].index(task),
            "SLURM_GTIDS": ",".join(map(str, tasks[node])),
            "SLURM_LAUNCH_NODE_IPADDR": layout.addresses[caller],
            "SLURM_SRUN_COMM_HOST": layout.addresses[caller],
        }
        if gpus := self.gpu_list(node):
            variables["SLURM_STEP_GPUS"] = gpus
        return self.node_variables(node) | _as_text(variables)

    def _cpus(self, node: str) -> int:
        return len(self._layout.ranks[node]) * self._cpus_per_task


def _as_text(variables: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}

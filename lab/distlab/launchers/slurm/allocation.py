"""A job's nodes as Slurm would describe them: its variables and its programs."""

from __future__ import annotations

import os
import posixpath
import shlex
from collections.abc import Mapping

from distlab.cluster.node_settings import user_name
from distlab.launchers.base import Layout, Start
from distlab.launchers.slurm.flags import Flags, count
from distlab.probe.slurm import task
from distlab.probe.slurm.hostlist import compress, compress_counts
from distlab.protocol.codes import Identity
from distlab.protocol.node_paths import RUN, kit_command
from distlab.protocol.requests import WriteText

FIRST_JOB_ID = 1001
PROBES = ("distlab.probe.slurm.task",)
_UNSUPPORTED_PROGRAMS = ("sacct", "salloc", "sbatch", "sbcast", "scancel", "sinfo", "squeue", "srun", "sstat")
# The job has the caller's Python environment already, so whatever would choose one does nothing.
_CONDA = """case "$1" in activate | deactivate | init | shell*) exit ;; esac
PATH=$(echo ":$PATH:" | sed "s|:${0%/*}:|:|g; s|^:||; s|:$||")
exec "${0##*/}" "$@"
"""
_ENVIRONMENT_MANAGERS = dict.fromkeys(("module", "ml", "activate"), ":")
_ENVIRONMENT_MANAGERS |= dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA)
# Slurm sets these only if the flag was given.
_FROM_FLAGS = {
    "account": "SLURM_JOB_ACCOUNT",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "distribution": "SLURM_DISTRIBUTION",
    "gpu-bind": "SLURM_GPU_BIND",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "partition": "SLURM_JOB_PARTITION",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
}
_MEMORY_FLAGS = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


class Allocation:
    def __init__(self, layout: Layout, name: str, tasks: list[int], gpus: list[int], flags: Flags) -> None:
        """`tasks` and `gpus` have a count for each of the layout's nodes."""
        self.layout = layout
        self.name = name
        self.flags = flags
        self.nodes = list(layout.ranks)
        self.tasks = dict(zip(self.nodes, tasks, strict=True))
        self.gpus = dict(zip(self.nodes, gpus, strict=True))
        self.job_id = FIRST_JOB_ID + list(layout.scenario.jobs).index(layout.name)
        self.spool = f"{RUN}/slurm/job{self.job_id}"
        self.is_simulated = layout.history.run.gpus == "simulated"
        self.has_gpus = layout.history.run.gpus != "none"

    def install(self, *programs: str) -> None:
        """Gives the job those modules of `probe.slurm` as programs, and stand-ins for the rest of Slurm."""
        for node in self.nodes:
            bodies = {name: self._running("unsupported", name) for name in _UNSUPPORTED_PROGRAMS}
            bodies |= {name: self._running(name) for name in programs} | _ENVIRONMENT_MANAGERS
            if self.is_simulated:
                bodies["nvidia-smi"] = self._running("nvidia_smi", str(self.layout.gpus[node]))
            for name, body in bodies.items():
                self.write(node, f"bin/{name}", f"#!/bin/sh\n{body}\n")

    def _running(self, module: str, *arguments: str) -> str:
        return f'exec {shlex.join([*self.command(module), *arguments])} "$@"'

    def command(self, module: str) -> list[str]:
        return kit_command(self.layout.python, f"distlab.probe.slurm.{module}")

    def write(self, node: str, name: str, text: str) -> str:
        """Returns the file's path. A node serves requests in order, so it is there for whatever starts next."""
        self.layout.connection.tell(node, WriteText(path=f"{self.spool}/{name}", text=text))
        return f"{self.spool}/{name}"

    def start_of(self, node: str, argv: list[str], identity: Identity, env: dict[str, str]) -> Start:
        """A task, or the batch script. One that is to start warm sets itself up, through the probe."""
        is_warm = self.layout.is_warm and posixpath.basename(argv[0]).startswith(("python", "torchrun"))
        argv = argv if is_warm else [*self.command("task"), *argv]
        return Start(node, argv, identity, env | {task.PROGRAMS: f"{self.spool}/bin"}, may_be_warm=is_warm)

    def job_variables(self) -> dict[str, str]:
        """What is the same on every node."""
        layout = self.layout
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
            "SLURM_TASKS_PER_NODE": compress_counts(self.tasks.values()),
            "SLURM_PRIO_PROCESS": 0,
            "SLURM_SUBMIT_DIR": layout.scenario.project,
            "SLURM_SUBMIT_HOST": layout.hosts[self.nodes[0]],
        }
        if layout.restarts:
            variables["SLURM_RESTART_COUNT"] = layout.restarts
        return as_text(variables) | flag_variables(self.flags)

    def node_variables(self, node: str) -> dict[str, str]:
        host = self.layout.hosts[node]
        variables: dict[str, object] = {
            "SLURMD_NODENAME": host,
            "SLURM_TOPOLOGY_ADDR": host,
            "SLURM_TOPOLOGY_ADDR_PATTERN": "node",
            "SLURM_CPUS_ON_NODE": self._cpus(node),
        }
        if self.gpus[node]:
            variables["SLURM_GPUS_ON_NODE"] = self.gpus[node]
            if self.has_gpus:
                variables["CUDA_VISIBLE_DEVICES"] = self.gpu_list(node)
        return as_text(variables)

    def gpu_list(self, node: str) -> str:
        return ",".join(map(str, range(self.gpus[node])))

    def task_variables(
        self, step: int, tasks: dict[str, list[int]], node: str, number: int, caller: str
    ) -> dict[str, str]:
        """What srun, run on the node `caller`, adds for one of a step's tasks."""
        layout = self.layout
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
            "SLURM_PROCID": number,
            "SLURM_LOCALID": tasks[node].index(number),
            "SLURM_GTIDS": ",".join(map(str, tasks[node])),
            "SLURM_LAUNCH_NODE_IPADDR": layout.addresses[caller],
            "SLURM_SRUN_COMM_HOST": layout.addresses[caller],
        }
        if gpus := self.gpu_list(node):
            variables["SLURM_STEP_GPUS"] = gpus
        return self.node_variables(node) | as_text(variables)

    def _cpus(self, node: str) -> int:
        if per_gpu := self.flags.get("cpus-per-gpu", "").isdecimal() and count(self.flags, "cpus-per-gpu"):
            return max(1, self.gpus[node]) * per_gpu
        return self.tasks[node] * (count(self.flags, "cpus-per-task") or 1)


def flag_variables(flags: Flags) -> dict[str, str]:
    variables = {name: flags[flag] for flag, name in _FROM_FLAGS.items() if flag in flags}
    for flag, name in _MEMORY_FLAGS.items():
        size = flags.get(flag, "").upper().removesuffix("B")
        number = size.rstrip("KMGT")
        if number.isdecimal() and (unit := _MEGABYTES.get(size[len(number) :])):
            variables[name] = str(int(int(number) * unit))
    return variables


def as_text(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}

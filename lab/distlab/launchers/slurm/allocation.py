"""A job's nodes, with the CPUs and GPUs that it has on each, and the variables that describe them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from distlab.cluster.node_settings import user_name
from distlab.launchers.base import Layout
from distlab.launchers.slurm.flags import Flags, count, time_limit_s
from distlab.launchers.slurm.placement import Capacity, Share
from distlab.launchers.slurm.shape import NODE_CPUS, Shape
from distlab.probe.slurm.hostlist import compress, compress_counts

CLUSTER_NAME = "distlab"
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
    "job-name": "SLURM_JOB_NAME",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "partition": "SLURM_JOB_PARTITION",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
}
_MEMORY_FLAGS = {"mem": "SLURM_MEM_PER_NODE", "mem-per-cpu": "SLURM_MEM_PER_CPU", "mem-per-gpu": "SLURM_MEM_PER_GPU"}
_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}
_SETS_THE_TASKS = {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}
_NO_LIMIT_S = 365 * 86400
# Nothing listens on it. Jobs use it as a number that all tasks of a step agree on.
_FIRST_SRUN_PORT = 60001
_SRUN_PORTS = 3000


@dataclass
class Allocation:
    layout: Layout
    job_id: int
    flags: Flags
    nodes: list[str]
    shape: Shape
    is_resized: bool = False
    """The lab gave it another shape than it asked for, so the counts that its script spells out may not fit."""
    started: int = field(default_factory=lambda: int(time.time()))

    @property
    def nodelist(self) -> str:
        return compress(self.layout.hosts[node] for node in self.nodes)

    @property
    def cpus(self) -> list[int]:
        if per_gpu := count(self.flags, "cpus-per-gpu"):
            return [max(tasks, gpus * per_gpu) for tasks, gpus in zip(self.shape.tasks, self.shape.gpus, strict=True)]
        per_node, per_task = count(self.flags, "ntasks-per-node") or 0, count(self.flags, "cpus-per-task") or 1
        return [max(tasks, per_node) * per_task for tasks in self.shape.tasks]

    @property
    def capacities(self) -> dict[str, Capacity]:
        """By host. An exclusive job's variables leave out the rest of the node, which it would fill with workers."""
        least = NODE_CPUS if "exclusive" in self.flags else 0
        sizes = zip(self.nodes, self.cpus, self.shape.gpus, strict=True)
        return {self.layout.hosts[node]: Capacity(max(least, cpus), gpus) for node, cpus, gpus in sizes}

    @property
    def ends(self) -> int:
        return self.started + (time_limit_s(self.flags) or _NO_LIMIT_S)

    def job_variables(self) -> dict[str, str]:
        """What is the same on every node."""
        flags, tasks = self.flags, self.shape.tasks
        has_count = flags.keys() & _SETS_THE_TASKS or {"gpus", "gpus-per-task"} <= flags.keys() or max(tasks) > 1
        room = tasks if has_count else [max(1, each // (count(flags, "cpus-per-task") or 1)) for each in self.cpus]
        variables: dict[str, object] = {
            "SLURM_CLUSTER_NAME": CLUSTER_NAME,
            "SLURM_JOB_ID": self.job_id,
            "SLURM_JOBID": self.job_id,
            "SLURM_JOB_PARTITION": CLUSTER_NAME,
            "SLURM_JOB_USER": user_name(),
            "SLURM_JOB_UID": os.getuid(),
            "SLURM_JOB_GID": os.getgid(),
            "SLURM_JOB_NODELIST": self.nodelist,
            "SLURM_NODELIST": self.nodelist,
            "SLURM_JOB_NUM_NODES": len(self.nodes),
            "SLURM_NNODES": len(self.nodes),
            "SLURM_JOB_CPUS_PER_NODE": compress_counts(self.cpus),
            "SLURM_TASKS_PER_NODE": compress_counts(room),
            "SLURM_JOB_START_TIME": self.started,
            "SLURM_JOB_END_TIME": self.ends,
            "SLURM_PRIO_PROCESS": 0,
        }
        if has_count:
            variables["SLURM_NTASKS"] = variables["SLURM_NPROCS"] = sum(tasks)
        if flags.get("export", "ALL").upper() != "ALL":
            variables["SLURM_EXPORT_ENV"] = flags["export"]
        if "open-mode" in flags:
            variables["SLURM_OPEN_MODE"] = flags["open-mode"][0].lower()
        if "overcommit" in flags:
            variables["SLURM_OVERCOMMIT"] = 1
        return _as_text(variables) | flag_variables(flags)

    def script_variables(self) -> dict[str, str]:
        node, gpus = self.nodes[0], range(self.shape.gpus[0])
        own: dict[str, object] = {"SLURM_NODEID": 0, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_GTIDS": 0}
        own |= {"ENVIRONMENT": "BATCH", "HOSTNAME": node}
        if gpus:
            own["SLURM_JOB_GPUS"] = _listed(list(gpus))
        return self._node_variables(node, self.cpus[0], len(gpus), list(gpus)) | _as_text(own)

    def task_variables(
        self, step: int, shares: dict[str, Share], node: str, number: int, gpus: list[int], caller: str
    ) -> dict[str, str]:
        """What srun, run on the node `caller`, adds for the task `number`, which sees these GPUs."""
        layout, share = self.layout, shares[node]
        counts = [len(each.tasks) for each in shares.values()]
        port = _FIRST_SRUN_PORT + (self.job_id * 16 + step) % _SRUN_PORTS
        variables: dict[str, object] = {
            "SLURM_STEP_ID": step,
            "SLURM_STEPID": step,
            "SLURM_STEP_NODELIST": compress(layout.hosts[each] for each in shares),
            "SLURM_STEP_NUM_NODES": len(shares),
            "SLURM_STEP_NUM_TASKS": sum(counts),
            "SLURM_STEP_TASKS_PER_NODE": compress_counts(counts),
            "SLURM_TASKS_PER_NODE": compress_counts(counts),
            "SLURM_NNODES": len(shares),
            "SLURM_NTASKS": sum(counts),
            "SLURM_NPROCS": sum(counts),
            "SLURM_NODEID": list(shares).index(node),
            "SLURM_PROCID": number,
            "SLURM_LOCALID": share.tasks.index(number),
            "SLURM_GTIDS": _listed(share.tasks),
            "SLURM_LAUNCH_NODE_IPADDR": layout.addresses[caller],
            "SLURM_SRUN_COMM_HOST": layout.addresses[caller],
            "SLURM_SRUN_COMM_PORT": port,
            "SLURM_STEP_LAUNCHER_PORT": port,
        }
        if gpus:
            variables["SLURM_STEP_GPUS"] = _listed(gpus)
        cpus = min(share.cpus, max(self.cpus[self.nodes.index(node)], len(share.tasks)))
        return self._node_variables(node, cpus, len(share.gpus), gpus) | _as_text(variables)

    def _node_variables(self, node: str, cpus: int, gpus: int, visible: list[int]) -> dict[str, str]:
        host = self.layout.hosts[node]
        variables: dict[str, object] = {
            "SLURMD_NODENAME": host,
            "SLURM_TOPOLOGY_ADDR": host,
            "SLURM_TOPOLOGY_ADDR_PATTERN": "node",
            "SLURM_CPUS_ON_NODE": cpus,
        }
        if gpus:
            variables["SLURM_GPUS_ON_NODE"] = gpus
        if any(self.shape.gpus) and self.layout.history.run.gpus != "none":
            variables["CUDA_VISIBLE_DEVICES"] = _listed(visible)
        return _as_text(variables)


def flag_variables(flags: Flags) -> dict[str, str]:
    variables = {name: flags[flag] for flag, name in _FROM_FLAGS.items() if flag in flags}
    for flag, name in _MEMORY_FLAGS.items():
        size = flags.get(flag, "").upper().removesuffix("B")
        number = size.rstrip("KMGT")
        if number.isdecimal() and (unit := _MEGABYTES.get(size[len(number) :])):
            variables[name] = str(int(int(number) * unit))
    per_task = [f"cpu={flags['cpus-per-task']}"] if "cpus-per-task" in flags else []
    for kind, _, number in (each.rpartition(":") for each in flags.get("gpus-per-task", "").split(",") if each):
        per_task.append(f"gres/gpu{':' * bool(kind)}{kind}={number}")
    return variables | ({"SLURM_TRES_PER_TASK": ",".join(per_task)} if per_task else {})


def _listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def _as_text(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}

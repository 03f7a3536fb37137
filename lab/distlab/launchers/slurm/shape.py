"""The cluster that a batch script asks for, and what it gets when the scenario says otherwise."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distlab.base.errors import ScenarioError
from distlab.launchers.slurm.flags import Flags, count, gpus_on_node
from distlab.launchers.slurm.script import BatchScript, read_script
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model import limits
from distlab.scenario.model.document import Document
from distlab.scenario.model.scenario import Cluster, Job, Scenario

_STARTS_RANKS = re.compile(r"^[^#\n]*(torchrun|torch\.distributed\.(run|launch)|accelerate\s+launch)", re.MULTILINE)


@dataclass(frozen=True)
class Shape:
    """One count for each node."""

    tasks: list[int]
    gpus: list[int]

    @property
    def ranks(self) -> list[int]:
        """A node's only task is taken to start a rank for each GPU, as torchrun does."""
        return [
            tasks if max(self.tasks) > 1 else max(1, gpus) for tasks, gpus in zip(self.tasks, self.gpus, strict=True)
        ]


def spread(tasks: int, nodes: int) -> list[int]:
    return [tasks // nodes + (at < tasks % nodes) for at in range(nodes)]


def asked_shape(script: BatchScript, default_nodes: int) -> Shape:
    flags = script.flags
    total, per_node = count(flags, "ntasks"), count(flags, "ntasks-per-node")
    implied = -(-total // per_node) if total and per_node else default_nodes
    nodes = count(flags, "nodes") or implied
    # Slurm gives no node to a job that has no task for it.
    nodes = min(nodes, total or nodes)
    if total and per_node and total > nodes * per_node:
        raise ScenarioError(f"{script.path.name}: {total} tasks do not fit on {nodes} nodes of {per_node} tasks each")
    if not total and not per_node and (gpus := gpus_on_node(flags, nodes, 1)):
        if per_gpu := count(flags, "ntasks-per-gpu"):
            per_node = gpus * per_gpu
        elif per_task := count(flags, "gpus-per-task"):
            per_node = max(1, gpus // per_task)
    tasks = spread(total or nodes * (per_node or 1), nodes)
    return Shape(tasks, [gpus_on_node(flags, nodes, each) or 0 for each in tasks])


def granted_shape(script: BatchScript, ranks: list[int]) -> Shape:
    """The script's shape, resized to give each node so many ranks."""
    asked = asked_shape(script, len(ranks))
    if asked.ranks == ranks:
        return asked
    tasks, gpus = asked.tasks[0], asked.gpus[0]
    starts_ranks = tasks == 1 and (gpus > 1 or _STARTS_RANKS.search(script.text))
    return Shape([1] * len(ranks) if starts_ranks else ranks, [-(-gpus * each // asked.ranks[0]) for each in ranks])


def granted_flags(script: BatchScript, shape: Shape) -> Flags:
    """The script's flags with the counts that it was granted, from which Slurm's variables are made."""
    if shape == asked_shape(script, len(shape.tasks)):
        return script.flags
    counts = {
        "ntasks-per-node": max(shape.tasks),
        "gpus": sum(shape.gpus),
        "gpus-per-node": max(shape.gpus),
        "gpus-per-task": max(shape.gpus) // max(shape.tasks),
    }
    return script.flags | {name: str(each) for name, each in counts.items() if name in script.flags}


def script_of(job: Job, project: str | Path, home: str) -> BatchScript:
    return read_script(job.argv, Path(project), job.options, home)


def gpus_by_node(scenario: Scenario, name: str, home: str) -> dict[str, int]:
    """How many GPUs a job needs on each of its nodes: what its batch script asks for, or else one a rank."""
    job, ranks = scenario.jobs[name], scenario.ranks_by_node(name)
    gpus = granted_shape(script_of(job, scenario.project, home), list(ranks.values())).gpus
    return dict(zip(ranks, gpus, strict=True)) if any(gpus) else ranks


def settings_from_scripts(document: Document, project: Path, home: str) -> Overrides | None:
    """Fills in what the scenario and the user's options leave open."""
    cluster, matrix = _map(document.get("cluster")), _map(document.get("matrix"))
    jobs = {name: job for name, given in _map(document.get("jobs")).items() if (job := _batch_job(given))}
    nodes = cluster.get("nodes")
    if not jobs:
        return None
    settings, wanted = Overrides(), {}
    is_open = nodes is None and "cluster.nodes" not in matrix
    default = nodes if isinstance(nodes, int) and 0 < nodes <= limits.NODES else Cluster().nodes

    def derive(path: str, value: Any, script: BatchScript) -> None:
        settings.replace[path], settings.labels[path] = value, f"the #SBATCH lines of {script.path.name}"

    for name, job in jobs.items():
        script, given = script_of(job, project, home), document["jobs"][name]
        ranks = asked_shape(script, default).ranks
        if given.get("launcher") is None and not _is_axis(matrix, name, "launcher"):
            derive(f"jobs.{name}.launcher", "sbatch", script)
        if is_open and given.get("nodes") is None:
            wanted[name] = (len(ranks), script)
        if given.get("ranks_per_node") is None and not _is_axis(matrix, name, "ranks_per_node"):
            is_uneven = len(set(ranks)) > 1 and (name in wanted or (nodes == len(ranks) and not given.get("nodes")))
            derive(f"jobs.{name}.ranks_per_node", ranks if is_uneven else ranks[0], script)
    if wanted:
        most, script = max(wanted.values(), key=lambda each: each[0])
        derive("cluster.nodes", most, script)
        for name, (own, script) in wanted.items():
            if own < most <= limits.NODES:
                derive(f"jobs.{name}.nodes", [f"node{at}" for at in range(own)], script)
    shared = cluster.get("shared")
    if "." not in (shared if isinstance(shared, list) else [shared]):
        settings.extend["cluster.shared"] = ["."]
    return settings


def _map(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def _is_axis(matrix: Document, name: str, key: str) -> bool:
    return any(f"jobs.{job}.{key}" in matrix for job in (name, "main", "*"))


def _batch_job(given: Any) -> Job | None:
    """A job that is wrong in itself is left for the scenario's own validation to explain."""
    given = _map(given)
    if given.get("launcher") not in (None, "sbatch"):
        return None
    try:
        job = Job.model_validate({key: given[key] for key in ("command", "options") if given.get(key) is not None})
    except ValidationError:
        return None
    program = os.path.basename(job.argv[0])
    return job if given.get("launcher") or program == "sbatch" or program.endswith((".sbatch", ".slurm")) else None

"""The cluster that a batch script asks for, and what it gets when the scenario says otherwise."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distlab.base.errors import ScenarioError
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.prefix import split_prefix
from distlab.launchers.commands.scripts import launcher_of_script
from distlab.launchers.slurm.flags import BadFlag, Flags, count, gpus_per_node, named_hosts
from distlab.launchers.slurm.script import BatchScript, read_script
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model import limits
from distlab.scenario.model.document import Document
from distlab.scenario.model.scenario import Cluster, Job, Scenario

# The size of a node is the site's secret. These are a usual GPU server's.
NODE_CPUS, _NODE_GPUS = 64, 8
_STARTS_RANKS = re.compile(r"^[^#\n]*(torchrun|torch\.distributed\.(run|launch)|accelerate\s+launch)", re.MULTILINE)


@dataclass(frozen=True)
class Shape:
    """One count for each node."""

    tasks: list[int]
    gpus: list[int]
    are_gpus_lent: bool = False
    """The job asked for none, and sees those that the scenario gives its nodes. No step has to wait for them."""

    @property
    def ranks(self) -> list[int]:
        """A node's only task is taken to start a rank for each GPU, as torchrun does."""
        return [
            tasks if max(self.tasks) > 1 else max(1, gpus) for tasks, gpus in zip(self.tasks, self.gpus, strict=True)
        ]


def spread(tasks: int, nodes: int) -> list[int]:
    return [tasks // nodes + (at < tasks % nodes) for at in range(nodes)]


def _pack(tasks: int, nodes: int, room: int) -> list[int]:
    """Slurm fills each idle node in turn, and leaves the later ones a task each."""
    room, counts = max(room, _divide_up(tasks, nodes)), list[int]()
    for later in reversed(range(nodes)):
        counts.append(min(room, tasks - sum(counts) - later))
    return counts


def _divide_up(total: int, each: int) -> int:
    return -(-total // each)


def asked_shape(flags: Flags, default_nodes: int | None = None) -> Shape:
    """What Slurm grants on an idle cluster. `default_nodes` stands in for a `--nodes` that nothing implies.

    Raises BadFlag if the counts contradict each other.
    """
    total, per_node = count(flags, "ntasks"), count(flags, "ntasks-per-node")
    gpus, gpus_each, per_task = count(flags, "gpus"), gpus_per_node(flags), count(flags, "gpus-per-task")
    per_gpu = count(flags, "ntasks-per-gpu")
    if gpus and not total and not per_node and (per_gpu or per_task):
        total = gpus * per_gpu if per_gpu else max(1, gpus // (per_task or 1))
    if total and per_gpu and not gpus and not gpus_each:
        gpus = _divide_up(total, per_gpu)
    if gpus_each and not total and not per_node and (per_gpu or per_task):
        per_node = gpus_each * per_gpu if per_gpu else max(1, gpus_each // (per_task or 1))
    room = max(1, NODE_CPUS // (count(flags, "cpus-per-task") or 1))
    if per_task or (gpus_each and per_gpu):
        node_gpus = gpus_each or _NODE_GPUS
        room = min(room, max(1, node_gpus // per_task if per_task else node_gpus * (per_gpu or 1)))
    least = max(
        _divide_up(total or 1, per_node or room),
        _divide_up(gpus or 0, gpus_each or _NODE_GPUS),
        len(named_hosts(flags, "nodelist")) if "/" not in flags.get("nodelist", "") else 0,
    )
    is_implied = (total and per_node) or (gpus and gpus_each)
    nodes = count(flags, "nodes") or (least if is_implied else default_nodes or least)
    # Slurm gives no node to a job that has no task for it.
    nodes = min(nodes, total or nodes)
    if total and per_node and total > nodes * per_node:
        raise BadFlag(f"{total} tasks do not fit on {nodes} nodes of {per_node} tasks each")
    # A job that names its nodes and a total of GPUs is taken to know how many a node has.
    is_sized_by_gpus = "nodes" in flags and (gpus or (per_task and not gpus_each))
    if not total:
        tasks = [per_node or 1] * nodes
    elif per_node or is_sized_by_gpus or "exclusive" in flags or ("nodes" not in flags and nodes != least):
        tasks = spread(total, nodes)
    else:
        tasks = _pack(total, nodes, room)
    if gpus_each is not None or not (gpus or per_task):
        return Shape(tasks, [gpus_each or 0] * nodes)
    if gpus and not per_task:
        return Shape(tasks, [_divide_up(gpus, nodes)] * nodes)
    return Shape(tasks, [each * (per_task or 0) for each in tasks])


def _shape_of(script: BatchScript, default_nodes: int | None) -> Shape:
    try:
        return asked_shape(script.flags, default_nodes)
    except BadFlag as error:
        raise ScenarioError(f"{script.path.name}: {error}") from None


def granted_shape(script: BatchScript, ranks: list[int]) -> Shape:
    """The script's shape, resized to give each node so many ranks."""
    asked = _shape_of(script, len(ranks))
    if asked.ranks == ranks:
        return asked
    tasks, gpus = asked.tasks[0], asked.gpus[0]
    starts_ranks = tasks == 1 and (gpus > 1 or _STARTS_RANKS.search(script.text))
    return Shape(
        [1] * len(ranks) if starts_ranks else ranks, [_divide_up(gpus * each, asked.ranks[0]) for each in ranks]
    )


def is_resized(script: BatchScript, shape: Shape) -> bool:
    return shape != _shape_of(script, None)


def granted_flags(script: BatchScript, shape: Shape) -> Flags:
    """The script's flags with the counts that it was granted, from which Slurm's variables are made."""
    if shape == _shape_of(script, len(shape.tasks)):
        return script.flags
    counts = {
        "ntasks-per-node": max(shape.tasks),
        "gpus": sum(shape.gpus),
        "gpus-per-node": max(shape.gpus),
        "gpus-per-task": max(shape.gpus) // max(shape.tasks),
        "ntasks": sum(shape.tasks),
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
    files = NamedFiles(project, home)
    jobs = {name: job for name, given in _map(document.get("jobs")).items() if (job := _batch_job(given, files))}
    nodes = cluster.get("nodes")
    if not jobs:
        return None
    settings, wanted = Overrides(), {}
    is_open = nodes is None and "cluster.nodes" not in matrix
    default = nodes if isinstance(nodes, int) and 0 < nodes <= limits.NODES else Cluster().nodes
    least_nodes, least_ranks = _named_in(document)
    if len(jobs) < len(document["jobs"]):
        least_nodes = max(least_nodes, default)  # The other jobs expect the usual cluster.

    def derive(path: str, value: Any, script: BatchScript) -> None:
        settings.replace[path], settings.labels[path] = value, f"the #SBATCH lines of {script.path.name}"

    for name, job in jobs.items():
        script, given = script_of(job, project, home), document["jobs"][name]
        own_nodes = given.get("nodes")
        open_nodes = len(own_nodes) if isinstance(own_nodes, list) and own_nodes else None if is_open else default
        ranks = _shape_of(script, open_nodes).ranks
        if open_nodes is None and (len(ranks) < least_nodes or sum(ranks) < least_ranks):
            ranks = _shape_of(script, max(default, least_nodes)).ranks
        if given.get("launcher") is None and not _is_axis(matrix, name, "launcher"):
            derive(f"jobs.{name}.launcher", "sbatch", script)
        if is_open and given.get("nodes") is None:
            wanted[name] = (len(ranks), script)
        if given.get("ranks_per_node") is None and not _is_axis(matrix, name, "ranks_per_node"):
            is_uneven = len(set(ranks)) > 1 and (name in wanted or (nodes == len(ranks) and not own_nodes))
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


def _named_in(value: Any, key: object = None) -> tuple[int, int]:
    """How many nodes and ranks a part of a scenario takes for granted, as a fault on node1 does."""
    if key in ("command", "env", "options"):
        return 0, 0
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else ((key, each) for each in value)
        counts = [_named_in(each, name) for name, each in parts]
        return max((each[0] for each in counts), default=0), max((each[1] for each in counts), default=0)
    if isinstance(value, str) and (match := re.fullmatch(r"node(\d{1,3})", value)):
        return int(match[1]) + 1, 0
    if isinstance(value, int) and 0 <= value <= limits.NODES and key == "nodes":
        return value, 0
    return 0, value + 1 if isinstance(value, int) and key == "rank" else 0


def _map(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def _is_axis(matrix: Document, name: str, key: str) -> bool:
    return any(f"jobs.{job}.{key}" in matrix for job in (name, "main", "*"))


def _batch_job(given: Any, files: NamedFiles) -> Job | None:
    """A job that is wrong in itself is left for the scenario's own validation to explain."""
    given = _map(given)
    if given.get("launcher") not in (None, "sbatch"):
        return None
    try:
        job = Job.model_validate({key: given[key] for key in ("command", "options") if given.get(key) is not None})
    except ValidationError:
        return None
    program = os.path.basename(split_prefix(job.argv)[1][0])
    if given.get("launcher") or program in ("sbatch", "srun") or program.endswith((".sbatch", ".slurm")):
        return job
    return job if not given.get("background") and launcher_of_script(job.argv, files) == "sbatch" else None

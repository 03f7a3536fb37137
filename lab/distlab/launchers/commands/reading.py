"""Which launcher a typed command is for, and the cluster that it asks for."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distlab.launchers.commands.accelerate import AccelerateCommand
from distlab.launchers.commands.base import AskedShape, LaunchCommand
from distlab.launchers.commands.deepspeed import DeepSpeedCommand
from distlab.launchers.commands.files import NamedFiles
from distlab.launchers.commands.mpi import MpiCommand
from distlab.launchers.commands.prefix import split_prefix
from distlab.launchers.commands.scripts import launcher_of_script, shape_of_script
from distlab.launchers.commands.torchrun import TorchrunCommand
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model import limits
from distlab.scenario.model.document import Document
from distlab.scenario.model.problems import Problem
from distlab.scenario.model.scenario import Cluster, Job


def read_command(argv: list[str]) -> LaunchCommand | None:
    """None if it starts with no launcher that the lab knows."""
    variables, argv = split_prefix(argv)
    for kind in (MpiCommand, DeepSpeedCommand, AccelerateCommand, TorchrunCommand):
        if length := kind.length_of_program(argv):
            return kind(argv[:length], argv[length:], variables)
    return None


def launcher_for(argv: list[str]) -> str | None:
    command, program = read_command(argv), posixpath.basename(split_prefix(argv)[1][0])
    return command.launcher if command else "head" if program == "pdsh" else None


def refuse_a_second_launcher(job: Job) -> None:
    command = read_command(job.argv)
    if command and job.launcher in command.launchers:
        if not command.rest:
            raise Problem(f"{' '.join(command.program)} is given nothing to run", "command")
    elif command:
        raise Problem(
            f"{' '.join(command.program)} starts ranks itself, and the lab would run it "
            f"under {job.launcher} once for each rank; give the script alone, as in `python train.py`, or keep the "
            f"command and use --launcher {command.launcher}",
            "command",
        )


def settings_from_commands(document: Document, project: Path, home: str) -> Overrides | None:
    """The shape that each typed command asks for, where the scenario leaves it open."""
    settings, matrix, jobs = Overrides(), _map(document.get("matrix")), _map(document.get("jobs"))
    nodes = _map(document.get("cluster")).get("nodes")
    # With other jobs beside it, one command does not size the cluster.
    may_size = nodes is None and "cluster.nodes" not in matrix and len(jobs) == 1
    for name, given in jobs.items():
        if (job := _job_of(_map(given))) is None:
            continue
        command, launcher = read_command(job.argv), given.get("launcher")
        is_free = not (launcher or job.background)
        own = given.get("nodes")
        is_open = given.get("ranks_per_node") is None and not any(axis.endswith(".ranks_per_node") for axis in matrix)
        files = NamedFiles(project, home, needs_hosts=is_open or (may_size and own is None))
        of_script = launcher_of_script(job.argv, files) if is_free else None
        if of_script == "head":
            settings.replace[f"jobs.{name}.launcher"] = of_script
        if of_script == "per-node" and not given.get("options"):
            settings.replace[f"jobs.{name}.launcher"] = of_script
            env = {key: str(value) for key, value in _map(given.get("env")).items()}
            asked, asker = shape_of_script(job.argv, env, files), "the script's torchrun"
        elif command and (is_free or launcher in command.launchers):
            asked, asker = command.asked_shape(files), " ".join(command.program)
        else:
            continue
        count = len(own) if isinstance(own, list) and own else nodes if type(nodes) is int else Cluster().nodes
        derived: dict[str, Any] = {}
        if may_size and own is None and (wanted := _nodes_wanted(asked)):
            count = derived["cluster.nodes"] = wanted
        if is_open and 0 < count <= limits.NODES and (ranks := _ranks_wanted(asked, count)):
            is_uneven = len(set(ranks)) > 1 and "cluster.nodes" not in matrix
            derived[f"jobs.{name}.ranks_per_node"] = ranks if is_uneven else ranks[0]
        settings.replace |= derived
        settings.labels |= dict.fromkeys(derived, f"the options of {asker}")
    return settings if settings.replace else None


def _nodes_wanted(asked: AskedShape) -> int | None:
    if asked.nodes:
        return asked.nodes
    if asked.ranks and asked.ranks_per_node:
        return -(-asked.ranks // asked.ranks_per_node)
    if filled := _filled(asked):
        return len(filled)
    count = len(asked.slots) or Cluster().nodes
    return min(count, asked.ranks) if asked.ranks else len(asked.slots) or None


def _ranks_wanted(asked: AskedShape, nodes: int) -> list[int]:
    filled = _filled(asked)
    if asked.ranks_per_node and not (asked.ranks and len(filled) == nodes):
        return [asked.ranks_per_node] * nodes
    if filled:
        return filled[:nodes] if len(filled) >= nodes else [filled[0]] * nodes
    return [max(1, asked.ranks // nodes + (at < asked.ranks % nodes)) for at in range(nodes)] if asked.ranks else []


def _filled(asked: AskedShape) -> list[int]:
    """The ranks on each host that gets any, as they fill its slots in turn. Empty if the slots do not say."""
    slots = [asked.ranks_per_node or each or 0 for each in asked.slots]
    if not slots and asked.ranks and asked.ranks_per_node:
        slots = [asked.ranks_per_node] * min(-(-asked.ranks // asked.ranks_per_node), limits.NODES + 1)
    left = asked.ranks or sum(slots)
    if not all(slots) or left > sum(slots):
        return []
    return [count for at, each in enumerate(slots) if (count := min(each, left - sum(slots[:at]))) > 0]


def _job_of(given: Document) -> Job | None:
    """A job that is wrong in itself is left for the scenario's own validation to explain."""
    try:
        return Job.model_validate({key: given[key] for key in ("command", "background") if given.get(key) is not None})
    except ValidationError:
        return None


def _map(value: Any) -> Document:
    return value if isinstance(value, dict) else {}

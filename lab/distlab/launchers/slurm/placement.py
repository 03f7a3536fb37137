"""Which of an allocation's nodes get a step's tasks, and which GPUs each task sees."""

from __future__ import annotations

from collections.abc import Mapping

from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, count
from distlab.launchers.slurm.shape import spread
from distlab.probe.slurm.hostlist import expand

MAX_TASKS = 1024


def place_tasks(flags: Flags, allocated: dict[str, int], busy: Mapping[str, int]) -> dict[str, list[int]]:
    """Each node's task numbers. `allocated` has the job's count of tasks for each, and `busy` those running.

    Raises BadFlag if the allocation has no room for the step.
    """
    required, excluded = _named(flags, "nodelist"), _named(flags, "exclude")
    if strangers := [node for node in required if node not in allocated]:
        raise BadFlag(f"Requested node configuration is not available: {strangers[0]} is not in the allocation")
    free = [node for node in list(allocated)[count(flags, "relative") or 0 :] if node not in excluded]
    total, per_node, wanted = count(flags, "ntasks"), count(flags, "ntasks-per-node"), count(flags, "nodes")
    if wanted is None:
        wanted = len(required) or (-(-total // per_node) if total and per_node else len(free))
    elif "-" in flags["nodes"]:
        wanted = max(wanted, min(len(free), int(flags["nodes"].partition("-")[2])))
    wanted = min(wanted, total or wanted)
    by_merit = free if "relative" in flags else sorted(free, key=lambda node: busy.get(node, 0))
    chosen = list(dict.fromkeys([*required, *by_merit]))[:wanted]
    if not 0 < wanted <= len(chosen):
        raise BadFlag(f"Only allocated {len(free)} nodes asked for {max(wanted, 1)}")
    nodes = [node for node in allocated if node in chosen]
    if total and per_node and total > wanted * per_node:
        raise BadFlag(f"{total} tasks do not fit on {wanted} nodes of {per_node} tasks each")
    counts = [per_node or allocated[node] for node in nodes]
    if (total or sum(counts)) > MAX_TASKS:
        raise UnsupportedFlag(f"a step of more than {MAX_TASKS} tasks")
    if total and total != sum(counts):
        counts = spread(total, wanted)
    slots = [(node, at) for node, each in zip(nodes, counts, strict=True) for at in range(each)]
    if flags.get("distribution", "").startswith("cyclic"):
        slots.sort(key=lambda slot: slot[1])
    return {node: [number for number, slot in enumerate(slots) if slot[0] == node] for node in nodes}


def _named(flags: Flags, name: str) -> list[str]:
    if "/" in flags.get(name, ""):
        raise UnsupportedFlag(f"a file as `srun --{name}`")
    try:
        return list(dict.fromkeys(expand(flags.get(name, ""))))
    except ValueError as error:
        raise BadFlag(str(error)) from None


def bound_gpus(flags: Flags, gpus: int, tasks: int, local: int) -> list[int]:
    """The GPUs, of so many on its node, that a task sees. `--gpus-per-task` hides the others unless told not to."""
    kind, _, value = flags.get("gpu-bind", "").removeprefix("verbose").lstrip(",").partition(":")
    if kind == "single" and value.isdecimal():
        return [local // max(1, int(value)) % gpus]
    if kind == "map_gpu" and value.replace(",", "").isdecimal():
        listed = [int(each) for each in value.split(",") if each]
        return [listed[local % len(listed)]]
    if kind not in ("", "none", "closest") and not (kind == "per_task" and value.isdecimal()):
        raise UnsupportedFlag(f"`srun --gpu-bind={flags['gpu-bind']}`")
    each = int(value) if kind == "per_task" else None if kind else count(flags, "gpus-per-task")
    if not each or each * tasks > gpus:
        return list(range(gpus))
    return list(range(local * each, (local + 1) * each))

"""Which of an allocation's nodes get a step's tasks, and which CPUs and GPUs the step takes there."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag, count, gpus_per_node, named_hosts

MAX_TASKS = 1024
_IMPLY_EXACT = {"exact", "exclusive", "cpus-per-task", "cpus-per-gpu"}
_NO_SUCH_CPUS = (
    "More processors requested than permitted; ask for more with #SBATCH --ntasks-per-node or --cpus-per-task, "
    "or with --exclusive if your site gives every job whole nodes"
)


class NoRoom(BadFlag):
    """The step is larger than its job."""


class TooFewGpus(NoRoom):
    def __init__(self) -> None:
        super().__init__("Invalid generic resource (gres) specification: the job has fewer GPUs on the step's nodes")


@dataclass(frozen=True)
class Capacity:
    cpus: int
    gpus: int


@dataclass
class Share:
    """What a step has on one node."""

    tasks: list[int] = field(default_factory=list)
    cpus: int = 0
    gpus: list[int] = field(default_factory=list)


def step_flags(own: Flags, inherited: Flags) -> tuple[Flags, str | None]:
    """srun's flags on top of those from its variables, with their counts reconciled, and its warning if it has one."""
    flags = inherited | own
    if "gpus" in own and "gpus-per-node" not in own:
        flags.pop("gpus-per-node", None)
    is_resized = "nodes" in own
    if not is_resized and (hosts := named_hosts(own, "nodelist")):
        flags["nodes"], is_resized = str(len(hosts)), True
    nodes, total, per_node = count(flags, "nodes"), count(flags, "ntasks"), count(flags, "ntasks-per-node")
    if not nodes or not total:
        return flags, None
    if total < nodes:
        flags["nodes"], nodes, is_resized = str(total), total, True
    if per_node and is_resized and "ntasks" not in own:
        del flags["ntasks"]
    elif per_node and total > (most := int(flags["nodes"].rpartition("-")[2])) * per_node:
        del flags["ntasks-per-node"]
        return flags, (
            f"can't honor --ntasks-per-node set to {per_node} which doesn't match the requested tasks {total} "
            f"with the maximum number of requested nodes {most}. Ignoring --ntasks-per-node."
        )
    return flags, None


def place_step(
    flags: Flags, capacities: dict[str, Capacity], taken: list[dict[str, Share]], is_lenient: bool = False
) -> dict[str, Share] | None:
    """The step's share of each of its hosts, or None while the steps that have `taken` theirs are in its way.

    Raises BadFlag if it would not fit an idle allocation either. If `is_lenient`, only its nodes have to fit.
    """
    try:
        alone = _place(flags, capacities, [], is_squeezed=False)
    except NoRoom:
        if not is_lenient:
            raise
        return _place(flags, capacities, [], is_squeezed=True)
    try:
        return _place(flags, capacities, taken, is_squeezed=False) if taken and "overlap" not in flags else alone
    except NoRoom:
        return None


def _place(
    flags: Flags, capacities: dict[str, Capacity], taken: list[dict[str, Share]], is_squeezed: bool
) -> dict[str, Share]:
    is_exact = bool(flags.keys() & _IMPLY_EXACT) and ("whole" not in flags or "cpus-per-task" in flags)
    cpus_per_task = count(flags, "cpus-per-task") or 1
    free_cpus, free_gpus, room = {}, {}, {}
    for host, capacity in capacities.items():
        others = [step[host] for step in taken if host in step]
        free_cpus[host] = 0 if others and not is_exact else capacity.cpus - sum(each.cpus for each in others)
        free_gpus[host] = [gpu for gpu in range(capacity.gpus) if not any(gpu in each.gpus for each in others)]
        by_cpus = MAX_TASKS if "overcommit" in flags and free_cpus[host] > 0 else free_cpus[host] // cpus_per_task
        by_gpus = _tasks_with_gpus(flags, len(free_gpus[host]), capacity.gpus)
        room[host] = MAX_TASKS if is_squeezed else min(by_cpus, by_gpus)
    hosts = _choose_hosts(flags, room)
    try:
        shares = _deal_tasks(flags, {host: room[host] for host in hosts}, free_gpus)
    except NoRoom:
        if any(_tasks_with_gpus(flags, len(free_gpus[host]), capacities[host].gpus) <= room[host] for host in hosts):
            raise TooFewGpus from None
        raise
    gpus = _count_gpus(flags, shares, free_gpus)
    if not is_squeezed and sum(gpus.values()) < (count(flags, "gpus") or 0) and gpus_per_node(flags) != 0:
        raise TooFewGpus
    for host, share in shares.items():
        share.gpus = free_gpus[host][: gpus[host]]
        needed = max(len(share.tasks) * cpus_per_task, len(share.gpus) * (count(flags, "cpus-per-gpu") or 0))
        share.cpus = min(needed, free_cpus[host]) if is_exact else free_cpus[host]
    return shares


def _tasks_with_gpus(flags: Flags, free: int, allocated: int) -> int:
    """How many tasks a node's free GPUs allow. A step that says nothing of GPUs wants all that its job has."""
    each_node, per_task = gpus_per_node(flags), count(flags, "gpus-per-task")
    if each_node == 0:
        return MAX_TASKS
    least = each_node or (1 if per_task or count(flags, "gpus") or "ntasks-per-gpu" in flags else allocated)
    return 0 if free < least else free // per_task if per_task else MAX_TASKS


def _choose_hosts(flags: Flags, room: dict[str, int]) -> list[str]:
    required, excluded = named_hosts(flags, "nodelist"), named_hosts(flags, "exclude")
    if strangers := [host for host in required if host not in room]:
        raise BadFlag(f"Requested node configuration is not available: {strangers[0]} is not in the allocation")
    allowed = [host for host in list(room)[count(flags, "relative") or 0 :] if host not in excluded]
    wanted = count(flags, "nodes") or min(len(allowed), count(flags, "ntasks") or len(allowed))
    if "-" in flags.get("nodes", ""):
        most = min(int(flags["nodes"].partition("-")[2]), count(flags, "ntasks") or MAX_TASKS)
        wanted = max(wanted, min(sum(room[host] > 0 for host in allowed), most))
    needed = count(flags, "ntasks-per-node") or -(-(count(flags, "ntasks") or 1) // max(1, wanted))
    by_merit = allowed if "relative" in flags else sorted(allowed, key=lambda host: -min(room[host], needed))
    chosen = list(dict.fromkeys([*required, *by_merit]))[:wanted]
    if not 0 < wanted <= len(chosen):
        raise NoRoom(f"Only allocated {len(allowed)} nodes asked for {max(wanted, 1)}")
    return [host for host in room if host in chosen]


def _deal_tasks(flags: Flags, room: dict[str, int], free_gpus: dict[str, list[int]]) -> dict[str, Share]:
    """Slurm deals tasks to the nodes in turn while they have room, and then numbers them."""
    per_node, total = count(flags, "ntasks-per-node"), count(flags, "ntasks")
    if total is None and not per_node and (per_gpu := count(flags, "ntasks-per-gpu")):
        gpus = count(flags, "gpus") or sum(gpus_per_node(flags) or len(free_gpus[host]) for host in room)
        total = max(len(room), gpus * per_gpu)
    total = total or len(room) * (per_node or 1)
    if total > MAX_TASKS:
        raise UnsupportedFlag(f"a step of more than {MAX_TASKS} tasks")
    slots = [(at, host) for at in range(min(total, per_node or total)) for host in room if at < room[host]][:total]
    if len(slots) < total or min(room.values()) < 1:
        raise NoRoom(_NO_SUCH_CPUS)
    if not flags.get("distribution", "").startswith("cyclic"):
        slots.sort(key=lambda slot: list(room).index(slot[1]))
    return {host: Share([number for number, slot in enumerate(slots) if slot[1] == host]) for host in room}


def _count_gpus(flags: Flags, shares: dict[str, Share], free: dict[str, list[int]]) -> dict[str, int]:
    each_node, per_task, left = gpus_per_node(flags), count(flags, "gpus-per-task"), count(flags, "gpus")
    counts = {}
    for later, (host, share) in zip(reversed(range(len(shares))), shares.items(), strict=True):
        if each_node is not None:
            wanted = each_node
        elif per_task is not None:
            wanted = per_task * len(share.tasks)
        elif left is not None:
            wanted = max(min(1, left), left - later)
        elif per_gpu := count(flags, "ntasks-per-gpu"):
            wanted = -(-len(share.tasks) // per_gpu)
        else:
            wanted = len(free[host])
        counts[host] = min(wanted, len(free[host]))
        left = left and left - counts[host]
    return counts


def bound_gpus(flags: Flags, gpus: list[int], tasks: int, local: int) -> list[int]:
    """Those of its step's GPUs that a task sees. `--gpus-per-task` and `--ntasks-per-gpu` imply a binding."""
    implied = f"per_task:{count(flags, 'gpus-per-task')}" if count(flags, "gpus-per-task") else ""
    implied = f"single:{flags['ntasks-per-gpu']}" if "ntasks-per-gpu" in flags else implied
    kind, _, value = (flags.get("gpu-bind", "").removeprefix("verbose").lstrip(",") or implied).partition(":")
    if not gpus or kind in ("", "none", "closest"):
        return gpus
    if kind == "single" and value.isdecimal():
        return [gpus[local // max(1, int(value)) % len(gpus)]]
    if kind == "per_task" and value.isdecimal():
        each = int(value)
        return gpus[local * each : (local + 1) * each] if 0 < each * tasks <= len(gpus) else gpus
    entries = [re.fullmatch(r"((?:0x)?[\da-f]{1,16})(?:\*([1-9]\d{0,2}))?", each) for each in value.lower().split(",")]
    listed = [entry[1] for entry in entries if entry for _ in range(int(entry[2] or 1))]
    if kind == "mask_gpu" and all(entries):
        return [gpu for gpu in gpus if int(listed[local % len(listed)], 16) >> gpu & 1] or gpus[:1]
    if kind == "map_gpu" and all(entries) and all(map(str.isdecimal, listed)):
        return [gpu for gpu in gpus if gpu == int(listed[local % len(listed)])] or gpus[:1]
    raise UnsupportedFlag(f"`srun --gpu-bind={flags['gpu-bind']}`")

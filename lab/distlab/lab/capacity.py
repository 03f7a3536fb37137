"""What a cluster needs of the machine, and what the machine has."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distlab.base.caller import Caller
from distlab.runtimes.registry import is_spread
from distlab.scenario.model.scenario import Scenario

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# Ranks spend much of their time waiting for each other.
_RANKS_PER_CORE = 2
_SHARE_TO_PLAN_WITH = 0.75
# Megabytes that no other process shares: the least that is plausible, and what is usual.
_AGENT, _ANY_RANK, _PYTHON_RANK, _WARM_RANK = (3, 15), (0, 400), (4, 400), (8, 80)
_WITH_TORCH, _WITH_CUDA_TORCH = (100, 400), (250, 500)
# A rank's own, gloo's, and the probe's.
_THREADS_WITH_TORCH = 4
_LOOK_AT_MEMORY_EVERY_S = 0.05


@dataclass(frozen=True)
class MemoryLimit:
    bytes: int
    what: str
    how_to_raise: str
    swap_bytes: int = 0

    @property
    def bytes_to_plan_with(self) -> float:
        """Swap keeps a cluster alive, but not within its time limits."""
        return (self.bytes - self.swap_bytes) * _SHARE_TO_PLAN_WITH


@dataclass(frozen=True)
class TaskLimit:
    """The kernel counts processes and threads alike."""

    tasks: int
    what: str
    how_to_raise: str


class MemoryGauge:
    """How far the machine's free memory falls while it is looked at. No estimate knows a job's model and data."""

    def __init__(self) -> None:
        self._at_first = self._least = _available_bytes()
        self._looked_at = 0.0

    def look(self) -> None:
        if self._at_first and time.monotonic() - self._looked_at > _LOOK_AT_MEMORY_EVERY_S:
            self._looked_at, self._least = time.monotonic(), min(self._least, _available_bytes())

    @property
    def peak_bytes(self) -> int:
        return self._at_first - self._least

    @property
    def bytes_to_plan_with(self) -> float:
        return self._at_first * _SHARE_TO_PLAN_WITH or math.inf


def ranks_at_once(scenario: Scenario) -> int:
    return _peak(scenario, lambda job: sum(scenario.ranks_by_node(job).values()))


def cluster_bytes(scenario: Scenario, caller: Caller, runtime: str | None = None, at_least: bool = False) -> int:
    """The memory that a cluster usually takes or, with `at_least`, surely does."""
    which = 0 if at_least else 1
    with_torch = (_WITH_CUDA_TORCH if not _has_image(scenario) and _has_cuda_torch() else _WITH_TORCH)[which]

    def job_megabytes(name: str) -> int:
        job, ranks = scenario.jobs[name], scenario.ranks_by_node(name)
        if job.traits.node_megabytes:
            return len(ranks) * job.traits.node_megabytes[which]
        is_python = os.path.basename(job.argv[0]).startswith("python")
        if scenario.warm and is_python:
            each = _WARM_RANK[which]
        elif job.traits.means_torch:
            each = with_torch
        else:
            each = (_PYTHON_RANK if is_python else _ANY_RANK)[which]
        return each * _processes(scenario, name)

    # Containers cannot share a warm interpreter.
    templates = scenario.cluster.nodes if _is_on_docker(scenario, caller, runtime) else 1 if at_least else 2
    fixed = scenario.cluster.nodes * _AGENT[which] + (templates * with_torch if scenario.warm else 0)
    return (fixed + _peak(scenario, job_megabytes)) << 20


def cluster_tasks(scenario: Scenario) -> int:
    """The processes and threads that a cluster surely has at once."""

    def job_tasks(name: str) -> int:
        threads = _THREADS_WITH_TORCH if scenario.jobs[name].traits.means_torch else 1
        return threads * _processes(scenario, name)

    return scenario.cluster.nodes * (2 if scenario.warm else 1) + _peak(scenario, job_tasks)


def _processes(scenario: Scenario, job: str) -> int:
    ranks = scenario.ranks_by_node(job)
    return sum(ranks.values()) + len(ranks) * scenario.jobs[job].traits.processes_per_node


def _has_image(scenario: Scenario) -> bool:
    return bool(scenario.cluster.image or scenario.cluster.build)


def _is_on_docker(scenario: Scenario, caller: Caller, runtime: str | None) -> bool:
    """Whether that is certain. Containers are the engine's children, so the caller's own limits do not bind them."""
    return _has_image(scenario) or (runtime or caller.variables.get("DISTLAB_RUNTIME")) == "docker"


def _is_elsewhere(scenario: Scenario, caller: Caller, runtime: str | None) -> bool:
    has_remote_engine = caller.variables.get("DOCKER_HOST", "").startswith(("tcp:", "ssh:", "http"))
    return is_spread(runtime, caller) or (_has_image(scenario) and has_remote_engine)


def is_queued_elsewhere(caller: Caller, runtime: str | None) -> bool:
    """A cluster's scheduler knows what room there is. A limit that the user has set is kept."""
    return is_spread(runtime, caller) and caller.amount("DISTLAB_MAX_RANKS") is None


def _has_cuda_torch() -> bool:
    """That build takes far more memory to import, even with no GPU."""
    with contextlib.suppress(ValueError):
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            return Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()
    return False


def _peak(scenario: Scenario, need: Callable[[str], int]) -> int:
    """Jobs that wait for the same job run together, and beside the servers that have started before them."""

    def servers_before(after: str | None) -> int:
        if after is None:
            return 0
        earlier = scenario.jobs[after].after
        servers = [name for name, job in scenario.jobs.items() if job.background and job.after == earlier]
        return sum(map(need, servers)) + servers_before(earlier)

    return max(
        servers_before(after) + sum(need(name) for name, job in scenario.jobs.items() if job.after == after)
        for after in {job.after for job in scenario.jobs.values()}
    )


def rank_limit(caller: Caller) -> float:
    """How many ranks of different clusters may run at once."""
    if (chosen := caller.amount("DISTLAB_MAX_RANKS")) is not None:
        return chosen
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            number for part in ("quota", "period") for number in _numbers(group / f"cpu.cfs_{part}_us")
        ]
        if len(quota) == 2:
            cores = min(cores, quota[0] / quota[1])
    return cores * _RANKS_PER_CORE


def may_overcommit(caller: Caller) -> bool:
    """Whether idle cores may let more ranks run than `rank_limit` says. A limit that the user has set is kept."""
    return caller.amount("DISTLAB_MAX_RANKS") is None and bool(_lines(PROC / "loadavg"))


def runnable() -> int:
    """How many threads on the machine want a core just now, beside the caller."""
    return int(_lines(PROC / "loadavg")[0].split()[3].partition("/")[0]) - 1


def memory_limit(scenario: Scenario, caller: Caller, runtime: str | None = None) -> MemoryLimit | None:
    """The tightest limit on the scenario's nodes. None if they run on another machine."""
    if (chosen := caller.amount("DISTLAB_MEMORY_GB")) is not None:
        return MemoryLimit(int(chosen * 2**30), "DISTLAB_MEMORY_GB", "raise that variable")
    if _is_elsewhere(scenario, caller, runtime):
        return None
    swap = _swap_bytes()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap
    override = "DISTLAB_MEMORY_GB overrides this limit"
    limits = [MemoryLimit(total, "this machine's memory", f"add memory or swap; {override}", swap)]
    for group in () if _is_on_docker(scenario, caller, runtime) else _cgroups("memory"):
        own_swap = min([swap, *_numbers(group / "memory.swap.max")])
        for file in (group / "memory.max", group / "memory.limit_in_bytes"):
            advice = f"raise it (a container's --memory, systemd's MemoryMax); {override}"
            limits += [MemoryLimit(n + own_swap, f"the limit in {file}", advice, own_swap) for n in _numbers(file)]
    return min(limits, key=lambda limit: limit.bytes)


def task_limit(scenario: Scenario, caller: Caller, runtime: str | None = None) -> TaskLimit | None:
    """The tightest limit on the scenario's processes and threads. None if none is known."""
    limits = [
        TaskLimit(number, f"kernel.{name}", f"raise it with `sudo sysctl -w kernel.{name}=N`")
        for name in (() if _is_elsewhere(scenario, caller, runtime) else ("pid_max", "threads-max"))
        for number in _numbers(PROC / "sys/kernel" / name)
    ]
    if not _is_on_docker(scenario, caller, runtime):
        advice = "raise it (a container's --pids-limit, systemd's TasksMax)"
        for file in (group / "pids.max" for group in _cgroups("pids")):
            limits += [TaskLimit(number, f"the limit in {file}", advice) for number in _numbers(file)]
        own = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        if own != resource.RLIM_INFINITY and os.getuid() != 0:
            limits.append(TaskLimit(own, "this user's limit", "raise it with `ulimit -u`"))
    return min(limits, key=lambda limit: limit.tasks, default=None)


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup's file, which spells "no limit" as `max` or -1."""
    return [int(word) for line in _lines(file) for word in line.split() if word.isdecimal()]


def _swap_bytes() -> int:
    return _meminfo("SwapTotal:")


def _available_bytes() -> int:
    return _meminfo("MemAvailable:")


def _meminfo(label: str) -> int:
    return sum(int(line.split()[1]) << 10 for line in _lines(PROC / "meminfo") if line.startswith(label))


def _cgroups(controller: str) -> Iterator[Path]:
    """The caller's cgroup and those above it, in version 2 and in version 1."""
    for line in _lines(PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))

"""What a cluster needs of the machine, and what the machine has."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distlab.errors import ScenarioError
from distlab.scenario.model import Scenario

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# Ranks spend much of their time waiting for each other.
_RANKS_PER_CORE = 2
_SHARE_TO_PLAN_WITH = 0.75
# Megabytes that no other process shares: the least that is plausible, and what is usual.
_AGENT, _ANY_RANK, _WITH_TORCH, _WARM_RANK, _RAY_NODE = (3, 15), (1, 400), (100, 400), (3, 80), (200, 900)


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


def ranks_at_once(scenario: Scenario) -> int:
    return _peak(scenario, lambda job: sum(scenario.ranks_by_node(job).values()))


def cluster_bytes(scenario: Scenario, at_least: bool = False) -> int:
    """The memory that a cluster usually takes or, with `at_least`, surely does."""
    which = 0 if at_least else 1

    def job_megabytes(name: str) -> int:
        launcher, ranks = scenario.jobs[name].launcher, scenario.ranks_by_node(name)
        if launcher == "ray":
            return len(ranks) * _RAY_NODE[which]
        # Only these launchers are sure to mean torch; under the others a rank may be any small program.
        cold = _WITH_TORCH if launcher in ("torchrun", "hivemind") else _ANY_RANK
        processes = sum(ranks.values()) + (len(ranks) if launcher == "torchrun" else 0)
        return processes * min(cold[which], _WARM_RANK[which] if scenario.warm else cold[which])

    templates = _WITH_TORCH[which] * (1 if at_least else 2) if scenario.warm else 0
    return (scenario.cluster.nodes * _AGENT[which] + templates + _peak(scenario, job_megabytes)) << 20


def _peak(scenario: Scenario, need: Callable[[str], int]) -> int:
    """Jobs that wait for no other run together; one that waits may have the machine to itself."""
    together = sum(need(name) for name, job in scenario.jobs.items() if job.after is None)
    return max(together, *map(need, scenario.jobs))


def rank_limit() -> float:
    """How many ranks of different clusters may run at once."""
    if (chosen := _setting("DISTLAB_MAX_RANKS")) is not None:
        return chosen
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            number for part in ("quota", "period") for number in _numbers(group / f"cpu.cfs_{part}_us")
        ]
        if len(quota) == 2:
            cores = min(cores, quota[0] / quota[1])
    return cores * _RANKS_PER_CORE


def memory_limit(scenario: Scenario, runtime: str | None = None) -> MemoryLimit | None:
    """The tightest limit on the scenario's nodes. None if they run on another machine."""
    if (chosen := _setting("DISTLAB_MEMORY_GB")) is not None:
        return MemoryLimit(int(chosen * 2**30), "DISTLAB_MEMORY_GB", "raise that variable")
    has_image = scenario.cluster.image or scenario.cluster.build
    if has_image and os.environ.get("DOCKER_HOST", "").startswith(("tcp:", "ssh:", "http")):
        return None
    swap = _swap_bytes()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap
    override = "DISTLAB_MEMORY_GB overrides this limit"
    limits = [MemoryLimit(total, "this machine's memory", f"add memory or swap; {override}", swap)]
    # Containers are the engine's children, and the caller's cgroup does not bind them.
    is_docker = has_image or (runtime or os.environ.get("DISTLAB_RUNTIME")) == "docker"
    for group in () if is_docker else _cgroups("memory"):
        own_swap = min([swap, *_numbers(group / "memory.swap.max")])
        for file in (group / "memory.max", group / "memory.limit_in_bytes"):
            advice = f"raise it (a container's --memory, systemd's MemoryMax); {override}"
            limits += [MemoryLimit(n + own_swap, f"the limit in {file}", advice, own_swap) for n in _numbers(file)]
    return min(limits, key=lambda limit: limit.bytes)


def _setting(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ScenarioError(f"{name} must be a number above 0, not {text!r}")


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup's file, which spells "no limit" as `max` or -1."""
    return [int(word) for line in _lines(file) for word in line.split() if word.isdecimal()]


def _swap_bytes() -> int:
    return sum(int(line.split()[1]) << 10 for line in _lines(PROC / "meminfo") if line.startswith("SwapTotal:"))


def _cgroups(controller: str) -> Iterator[Path]:
    """The caller's cgroup and those above it, in version 2 and in version 1."""
    for line in _lines(PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))

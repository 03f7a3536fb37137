"""Which GPUs a scenario's nodes get."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.protocol.codes import GpuMode
from distlab.protocol.probe_channel import describe_probe
from distlab.runtimes.base import Runtime, System
from distlab.runtimes.nvidia import Gpu
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.preempted import each_start

_CURE = "--gpus simulated runs CUDA code without them"


@dataclass(frozen=True)
class Gpus:
    mode: GpuMode = "none"
    counts: dict[str, int] = field(default_factory=dict)
    devices: tuple[tuple[str, ...], ...] = ()
    """For real GPUs: what the runtime is to hand to each node."""
    remark: str | None = None

    def probes(self, node: str) -> list[str]:
        """As words of DISTLAB_PROBES."""
        if self.mode == "simulated":
            return [describe_probe("simulated-gpus", "distlab.probe.gpus", {"count": self.counts[node]})]
        return [describe_probe("gpu-demand", "distlab.probe.torch.gpu_demand", {})] if self.mode == "none" else []

    def variables(self, node: str) -> dict[str, str]:
        if self.mode != "real":
            return {}
        return {
            # Nodes share a boot id. If NCCL took them for one host, it would pass the network by.
            "NCCL_HOSTID": node,
            # Docker forbids get_mempolicy, without which NCCL 2.24 to 2.26.4 cannot get shared memory from CUDA.
            "NCCL_CUMEM_HOST_ENABLE": "0",
            # This service for diagnosis has every rank take port 28028, which would count as the job's doing.
            "NCCL_RAS_ENABLE": "0",
        }


def choose_gpus(scenario: Scenario, runtime: Runtime, system: System, caller: Caller) -> Gpus:
    """Raises LabError if the scenario asks for a count that is not there."""
    nodes, wanted = scenario.cluster.node_names, scenario.cluster.gpus
    shapes = [_needs(each, job, caller) for job in scenario.jobs for each in each_start(scenario, job)]
    ranks = {node: max(shape.get(node, 0) for shape in shapes) for node in nodes}
    none = dict.fromkeys(nodes, 0)
    if wanted == "simulated":
        fewest = scenario.cluster.simulated_gpus or 1
        return Gpus("simulated", {node: max(fewest, count) for node, count in ranks.items()})
    if wanted in ("none", 0):
        return Gpus("none", none)
    is_required = isinstance(wanted, int)
    counts = dict.fromkeys(nodes, wanted) if isinstance(wanted, int) else ranks
    needed = sum(counts.values())
    if runtime.schedules_gpus:
        handles = tuple(tuple(map(str, range(count))) for count in counts.values())
        return Gpus("real", counts, handles) if is_required else Gpus("none", none)
    try:
        present = runtime.gpus(system, caller, is_required)
    except LabError as error:
        supply = f"none can be used: {error}"
    else:
        allowed = _allowed(present, caller)
        if len(allowed) >= needed:
            return _deal(allowed, counts)
        if not present and not is_required:
            return Gpus("none", none)
        supply = f"the machine has {len(present) or 'none'}"
        if len(allowed) < len(present):
            supply += f", of which CUDA_VISIBLE_DEVICES allows {len(allowed) or 'none'}"
    demand = f"{needed} GPU{'s' * (needed > 1)}"
    if is_required:
        raise LabError(f"`gpus: {wanted}` on each node makes {demand}, and {supply}; {_CURE}")
    return Gpus("none", none, remark=f"ran without GPUs: one for each rank makes {demand}, and {supply}; {_CURE}")


def _needs(scenario: Scenario, job: str, caller: Caller) -> dict[str, int]:
    own_count = scenario.jobs[job].traits.gpus_by_node
    return own_count(scenario, job, caller.home) if own_count else scenario.ranks_by_node(job)


def _allowed(gpus: list[Gpu], caller: Caller) -> list[Gpu]:
    """Those that the caller may use. As for CUDA, the list ends at the first entry that names no GPU."""
    if (listed := caller.variables.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    allowed: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        named = [gpu for gpu in gpus if entry == str(gpu.index) or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))]
        if len(named) != 1 or named[0] in allowed:
            break
        allowed += named
    return allowed


def _deal(gpus: list[Gpu], counts: dict[str, int]) -> Gpus:
    deck = iter(gpus)
    hands = {node: list(itertools.islice(deck, count)) for node, count in counts.items()}
    devices = tuple(tuple(dict.fromkeys(each for gpu in hand for each in gpu.handles)) for hand in hands.values())
    models = " and ".join(dict.fromkeys(gpu.model for hand in hands.values() for gpu in hand))
    shares = [f"{node} has GPU {', '.join(str(gpu.index) for gpu in hand)}" for node, hand in hands.items() if hand]
    return Gpus("real", counts, devices, f"ran on real GPUs ({models}): {'; '.join(shares)}")

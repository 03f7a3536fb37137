"""Which GPUs a scenario's nodes get."""

from __future__ import annotations

from dataclasses import dataclass, field

from distlab.errors import LabError
from distlab.runtimes.base import Runtime
from distlab.scenario.model import Scenario


@dataclass(frozen=True)
class Gpus:
    mode: str = "none"
    """"none", "simulated" or "real"."""
    counts: dict[str, int] = field(default_factory=dict)
    devices: tuple[tuple[str, ...], ...] = ()
    """For real GPUs: what the runtime is to hand to each node."""
    remark: str | None = None

    def probes(self, node: str) -> list[str]:
        if self.mode == "simulated":
            return [f"distlab.probe.gpus:{self.counts[node]}"]
        return ["distlab.probe.gpu_demand"] if self.mode == "none" else []

    def variables(self, node: str) -> dict[str, str]:
        return {}


def choose_gpus(scenario: Scenario, runtime: Runtime) -> Gpus:
    nodes, wanted = scenario.cluster.node_names, scenario.cluster.gpus
    if wanted == "simulated":
        shapes = [scenario.ranks_by_node(job) for job in scenario.jobs]
        return Gpus("simulated", {node: max(1, *(shape.get(node, 0) for shape in shapes)) for node in nodes})
    if isinstance(wanted, int) and wanted > 0:
        raise LabError(f"each node is to have {wanted} GPUs and this machine has none; use --gpus simulated")
    return Gpus("none", dict.fromkeys(nodes, 0))

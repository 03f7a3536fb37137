"""What a scenario asks of its nodes, beyond what any process may do."""

from __future__ import annotations

from distlab.base.paths import is_within
from distlab.cluster.node_settings import Wiring
from distlab.runtimes.base import Demands, Disk
from distlab.scenario.model import conditions as kinds
from distlab.scenario.model.scenario import Scenario

_OF_THE_NETWORK = (kinds.Firewall, kinds.Nat, kinds.SecondNic, kinds.Ipv6Only, kinds.DualStack)


def demands_of(scenario: Scenario, wiring: Wiring, disks: tuple[Disk, ...], files: tuple[str, ...]) -> Demands:
    """`files` are the caller's that each node gets a copy of."""
    cluster, shapes = scenario.cluster, [scenario.ranks_by_node(job) for job in scenario.jobs]
    network_for = [f"the condition {each.name}" for each in cluster.conditions if isinstance(each, _OF_THE_NETWORK)]
    network_for += [
        f"the fault {each.kind}"
        for each in scenario.faults
        if each.partition or each.loss or each.delay or each.bandwidth
    ]
    root_for = [f"the condition {each.name}" for each in cluster.conditions_of(kinds.LoopbackHostname)]
    placed = [*files, *([*wiring.pods.files, *wiring.pods.links] if wiring.pods else [])]
    root_for += [f"making {path}" for path in placed if not any(is_within(path, disk.path) for disk in disks)][:1]
    ranks = tuple(max(shape.get(node, 0) for shape in shapes) for node in cluster.node_names)
    return Demands(ranks, scenario.timeout, tuple(root_for), tuple(dict.fromkeys(network_for)))

"""What each condition does to a cluster."""

from __future__ import annotations

import dataclasses
import glob
import random
from collections.abc import Callable
from typing import Any

from distlab.base.errors import LabError
from distlab.cluster.node_settings import Wiring
from distlab.cluster.pods import PodSettings
from distlab.protocol.requests import LinkRules, WatchSettings
from distlab.runtimes.base import System
from distlab.scenario.model import conditions as kinds
from distlab.scenario.model.faults import Fault
from distlab.scenario.model.parts import port_bounds
from distlab.scenario.model.scenario import Scenario

_FAKETIME = ("/usr/lib/*/faketime", "/usr/lib*/faketime", "/usr/local/lib/faketime")
FAKETIME_ADVICE = "clock-skew needs libfaketime; install it, as with `sudo apt-get install libfaketime`"


def find_faketime() -> str | None:
    return next((path for folder in _FAKETIME for path in glob.glob(f"{folder}/libfaketime.so.1")), None)


class ConditionEffects:
    """All that a scenario's conditions add up to."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.nodes = scenario.cluster.node_names
        self.seed = seed
        self.random = random.Random(seed)
        self.wiring = Wiring()
        self.link_rules: dict[str, LinkRules] = {node: {} for node in self.nodes}
        self.watch_settings: dict[str, WatchSettings] = {node: {} for node in self.nodes}
        self.variables: dict[str, dict[str, str]] = {}
        self.late_s: dict[str, float] = {}
        self.node_order = list(self.nodes)
        for condition in scenario.cluster.conditions:
            _EFFECTS[type(condition)](self, condition)
        relayed = {node for node, rules in self.link_rules.items() if rules}
        for fault in scenario.faults:
            relayed.update(self.linked_nodes(fault))
            if fault.disk_full:
                self.watch_settings[self.node_or_last(fault.disk_full.node)]["can_fill_disk"] = True
        self.rewire(relayed=frozenset(relayed))
        if pods := PodSettings.of(scenario, has_dns=self.wiring.resolves_peers):
            # No pod knows the nodes' own names, and a pod's index decides its rank.
            self.rewire(pods=pods, resolves_peers=False)
            self.node_order = list(self.nodes)

    def rewire(self, **changes: Any) -> None:
        self.wiring = dataclasses.replace(self.wiring, **changes)

    def node_or_last(self, node: str | None) -> str:
        return node or self.nodes[-1]

    def linked_nodes(self, fault: Fault) -> list[str]:
        """The nodes whose links a fault disturbs."""
        if fault.partition:
            return [node for group in fault.partition for node in group]
        on_node = fault.loss or fault.delay or fault.bandwidth
        return [self.node_or_last(on_node.node)] if on_node else []

    def variables_of(self, node: str, system: System) -> dict[str, str]:
        variables = self.variables.get(node, {})
        if "FAKETIME" not in variables:
            return variables
        if (library := system.faketime or find_faketime()) is None:
            raise LabError(FAKETIME_ADVICE)
        return variables | {"LD_PRELOAD": library}

    def place_ranks(self, counts: dict[str, int]) -> dict[str, list[int]]:
        """Numbers a job's ranks node by node."""
        is_shuffled = self.node_order != self.nodes
        ranks: dict[str, list[int]] = {}
        first = 0
        for node in sorted(counts, key=self.node_order.index) if is_shuffled else counts:
            if counts[node]:
                ranks[node] = list(range(first, first + counts[node]))
            first += counts[node]
        return ranks


def skewed_nodes(scenario: Scenario, system: System) -> dict[str, dict[str, str]]:
    """With the variables that their warm interpreters must start with, since a fork cannot load libfaketime."""
    if not scenario.cluster.conditions_of(kinds.ClockSkew) or not (system.faketime or find_faketime()):
        return {}
    effects = ConditionEffects(scenario, seed=0)
    return {node: effects.variables_of(node, system) for node in effects.variables}


def _slow_disk(cluster: ConditionEffects, condition: kinds.SlowDisk) -> None:
    for settings in cluster.watch_settings.values():
        job = condition.job or cluster.scenario.main_job
        settings.setdefault("slow_disk", []).append(
            (job, condition.rank, condition.seconds, condition.until_others_wait)
        )


def _port_thief(cluster: ConditionEffects, _: kinds.PortThief) -> None:
    for settings in cluster.watch_settings.values():
        settings["port_thief"] = True


def _busy_ports(cluster: ConditionEffects, condition: kinds.BusyPorts) -> None:
    for node in [condition.node] if condition.node else cluster.nodes:
        cluster.watch_settings[node].setdefault("busy_ports", []).extend(condition.ports)


def _firewall(cluster: ConditionEffects, condition: kinds.Firewall) -> None:
    for rules in cluster.link_rules.values():
        rules.setdefault("open_ports", []).extend(map(port_bounds, condition.ports))


def _nat(cluster: ConditionEffects, condition: kinds.Nat) -> None:
    for node in condition.nodes or cluster.nodes[-1:]:
        cluster.link_rules[node]["nat"] = True


def _second_nic(cluster: ConditionEffects, condition: kinds.SecondNic) -> None:
    cluster.rewire(has_second_nic=True, **({"own_name": "dead"} if condition.named else {}))


def _dual_stack(cluster: ConditionEffects, condition: kinds.DualStack) -> None:
    cluster.rewire(with_ipv6=cluster.wiring.with_ipv6.union([condition.node] if condition.node else cluster.nodes))


def _shuffled_ranks(cluster: ConditionEffects, _: kinds.ShuffledRanks) -> None:
    while len(cluster.nodes) > 1 and cluster.node_order[0] == cluster.nodes[0]:
        cluster.random.shuffle(cluster.node_order)


def _late_node(cluster: ConditionEffects, condition: kinds.LateNode) -> None:
    cluster.late_s[cluster.node_or_last(condition.node)] = condition.seconds


def _clock_skew(cluster: ConditionEffects, condition: kinds.ClockSkew) -> None:
    # A time namespace moves only the monotonic clocks, and reading a clock is no system call to trap.
    cluster.variables[cluster.node_or_last(condition.node)] = {
        "FAKETIME": f"{condition.seconds:+f}",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "FAKETIME_DISABLE_SHM": "1",
        "NO_FAKE_STAT": "1",
    }


_EFFECTS: dict[type[kinds.Condition], Callable[[ConditionEffects, Any], None]] = {
    kinds.SharedDisk: lambda *_: None,  # It is a matter of disks: see `cluster/disks.py`.
    kinds.Nfs: lambda cluster, nfs: cluster.rewire(nfs=nfs),
    kinds.SlowDisk: _slow_disk,
    kinds.PortThief: _port_thief,
    kinds.BusyPorts: _busy_ports,
    kinds.Firewall: _firewall,
    kinds.Nat: _nat,
    kinds.LoopbackHostname: lambda cluster, _: cluster.rewire(own_name="loopback"),
    kinds.NoDns: lambda cluster, _: cluster.rewire(resolves_peers=False),
    kinds.SecondNic: _second_nic,
    kinds.Ipv6Only: lambda cluster, _: cluster.rewire(with_ipv6=frozenset(cluster.nodes), has_ipv4=False),
    kinds.DualStack: _dual_stack,
    kinds.ShuffledRanks: _shuffled_ranks,
    kinds.LateNode: _late_node,
    kinds.ClockSkew: _clock_skew,
}

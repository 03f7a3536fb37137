"""What each agent is told at the start: its user, its files under /etc, and its network."""

from __future__ import annotations

import os
import pwd
import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath

from distlab.base.paths import is_within
from distlab.cluster.pods import PodSettings
from distlab.protocol.addresses import ipv6_for
from distlab.protocol.node_paths import BIN, ZONE
from distlab.protocol.requests import NAME_SERVER, NetworkSettings, SetUp
from distlab.runtimes.base import PREFIX_LENGTH, ClusterPlan, Nodes, node_addresses
from distlab.runtimes.namespaces.advice import read_setting
from distlab.scenario.model.conditions import Nfs

_DEAD_SUBNET = "10.76.0.0"
_PID_STRIDE, _PID_SPAN = 211, 6000
# The kernel's default. The neighbour table is one for all namespaces, and only static entries escape it.
_NEIGHBOUR_LIMIT = 1024


@dataclass(frozen=True)
class Wiring:
    """The conditions that are built into nodes, and so tell one cluster from another."""

    relayed: frozenset[str] = frozenset()
    has_second_nic: bool = False
    own_name: str = "address"
    """What a node's own name resolves to: "address", "loopback" or "dead"."""
    resolves_peers: bool = True
    pods: PodSettings | None = None
    nfs: Nfs | None = None
    with_ipv6: frozenset[str] = frozenset()
    has_ipv4: bool = True

    def families_of(self, node: str) -> list[int]:
        return [4] * self.has_ipv4 + [6] * (node in self.with_ipv6)

    def main_addresses(self, ipv4: dict[str, str]) -> dict[str, str]:
        """Those that every node can reach, given the ones that the runtime has handed out."""
        return ipv4 if self.has_ipv4 else {node: ipv6_for(address) for node, address in ipv4.items()}

    def second_addresses(self, main: dict[str, str]) -> dict[str, str]:
        return {node: ipv6_for(main[node]) for node in main if self.has_ipv4 and node in self.with_ipv6}


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return "user"


def dead_addresses(plan: ClusterPlan, wiring: Wiring) -> dict[str, str]:
    return wiring.main_addresses(node_addresses(_DEAD_SUBNET, plan.nodes)) if wiring.has_second_nic else {}


def settings_by_node(plan: ClusterPlan, nodes: Nodes, wiring: Wiring, home: str) -> dict[str, SetUp]:
    uid, gid = plan.system.user or ((0, 0) if nodes.has_own_root else (os.getuid(), os.getgid()))
    groups = [] if plan.system.image else os.getgroups()
    owned, sealed = _permissions(plan, home)
    files = _common_files(plan, uid, gid, home)
    if wiring.pods and not plan.system.image:
        # A container may write anywhere in its own files.
        parents = [str(parent) for link in wiring.pods.links for parent in PurePosixPath(link).parents]
        owned, sealed = dict.fromkeys([*sealed, *parents], 0o755) | owned, []
    main = wiring.main_addresses(nodes.addresses)
    second = wiring.second_addresses(main)
    if wiring.pods:
        files |= wiring.pods.files | {ZONE: wiring.pods.zone(main) + wiring.pods.zone(second)}
    if wiring.with_ipv6:
        # Otherwise a name has only its first line in the hosts file.
        files["/etc/host.conf"] = "multi on\n"
    dead = dead_addresses(plan, wiring)
    count = len(plan.nodes)
    is_crowded = count * count > (read_setting("net.ipv4.neigh.default.gc_thresh3") or _NEIGHBOUR_LIMIT) // 2
    settings = {}
    for index, node in enumerate(plan.nodes):
        address = nodes.addresses[node]
        network: NetworkSettings = {
            "address": address,
            "families": wiring.families_of(node),
            "prefix": PREFIX_LENGTH,
            "has_relay": node in wiring.relayed,
            "dead_address": dead.get(node),
            "neighbours": [each for each in nodes.addresses.values() if each != address] if is_crowded else [],
        }
        own_files = {
            "/etc/hostname": f"{plan.hostname(node)}\n",
            "/etc/hosts": _hosts(node, main, second, dead, wiring),
        }
        if wiring.with_ipv6:
            # A name that the hosts file has in one family alone is asked of the name server in the other.
            own_files[ZONE] = files.get(ZONE, "") + own_files["/etc/hosts"]
        all_files = files | own_files
        if not nodes.can_change_system:
            # The name server stands in for the hosts file. It knows the IPv6 form of an address by itself.
            named = (line for line in own_files["/etc/hosts"].splitlines(True) if not line.startswith("::"))
            all_files = {path: text for path, text in all_files.items() if not path.startswith("/etc/")}
            all_files[ZONE] = files.get(ZONE, "") + "".join(named)
        settings[node] = SetUp(
            node=node,
            uid=uid,
            gid=gid,
            groups=groups,
            owned=owned,
            sealed=sealed,
            files=all_files,
            links=wiring.pods.links if wiring.pods else {},
            network=network if nodes.can_change_network else None,
            pids_to_skip=index * _PID_STRIDE % _PID_SPAN,
        )
    return settings


def _hosts(node: str, addresses: dict[str, str], second: dict[str, str], dead: dict[str, str], wiring: Wiring) -> str:
    own = {"address": addresses[node], "loopback": "127.0.1.1", "dead": dead.get(node, "")}[wiring.own_name]
    names = {each: [each] for each in (addresses if wiring.resolves_peers else [node])}
    if wiring.pods:
        names = wiring.pods.host_names(node)
    known = {" ".join(words): own if each == node else addresses[each] for each, words in names.items() if words}
    known |= wiring.pods.by_node[node].host_aliases if wiring.pods else {}
    lines = ["127.0.0.1 localhost", f"::1 {'localhost ' * (node in wiring.with_ipv6)}ip6-localhost ip6-loopback"]
    with_second = {addresses[each]: address for each, address in second.items()}
    lines += [f"{with_second[address]} {name}" for name, address in known.items() if address in with_second]
    lines += [f"{address} {name}" for name, address in known.items()]
    # c10d looks its peers up by their IPv6 form, and warns if that fails. Beside real IPv6, that has a name of its own.
    for name, address in known.items():
        if ":" not in address:
            lines.append(f"::ffff:{address} {f'{name.split()[0]}-ipv4' if wiring.with_ipv6 else name}")
    return "\n".join(lines) + "\n"


def _common_files(plan: ClusterPlan, uid: int, gid: int, home: str) -> dict[str, str]:
    name = user_name()
    files = {
        "/etc/resolv.conf": f"nameserver {NAME_SERVER}\noptions attempts:1\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/passwd": f"{name}:x:{uid}:{gid}::{home}:/bin/sh\n" + ("root:x:0:0::/root:/bin/sh\n" if uid else ""),
        "/etc/group": f"{name}:x:{gid}:\n" + ("root:x:0:\n" if gid else ""),
    }
    # For systems on which Python has only the name python3.
    files[f"{BIN}/python"] = f'#!/bin/sh\nexec {shlex.quote(plan.system.python)} "$@"\n'
    return files


def _permissions(plan: ClusterPlan, home: str) -> tuple[dict[str, int], list[str]]:
    """The folders that the user owns, and those made only to hold a mount, which the user may not write."""
    disks = [disk.path for disk in plan.disks]
    owned = dict.fromkeys(disks, 0o755) | {"/tmp": 0o1777, "/var/tmp": 0o1777}
    sealed = {"/etc"}
    seeded = [disk.path for disk in plan.disks if disk.seed]
    for path in [*disks, *(target for _, target in plan.system.read_only), "/var/tmp"]:
        for parent in map(str, PurePosixPath(path).parents):
            if not any(is_within(parent, disk) for disk in disks):
                sealed.add(parent)
            elif not any(is_within(parent, disk) and os.path.exists(parent) for disk in seeded):
                owned.setdefault(parent, 0o755)
    return owned, [] if plan.system.image else sorted(sealed)

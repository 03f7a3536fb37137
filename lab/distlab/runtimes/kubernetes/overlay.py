"""Gives a pod the network that the other runtimes' nodes have, as a VXLAN over the cluster's own.

Conditions and faults change addresses and links. A cluster's network plugin would drop what it then sends.
"""

from __future__ import annotations

import socket
import sys

from distlab.agent.linux.netlink import UP, Netlink, mac_of, mtu_of

# Not the usual ports, on which network plugins let no pod send.
_PORT = 8473
_LINK, _HEADERS_BYTES = 100, 50
_IS_PERMANENT = 4
# NCCL passes over interfaces whose names start so.
_UNDERLAY = "dockerpod"


def lay_over(address: str, prefix: int, peers: list[str]) -> None:
    """`peers` are the other pods' own addresses."""
    index, netlink = socket.if_nametoindex("eth0"), Netlink()
    routes, neighbours = _table("route"), _table("arp")
    # Before Linux 6.2 a link must be down to be renamed, and that removes its routes and neighbours.
    netlink.set_link(index, 0)
    netlink.set_link(index, 0, name=_UNDERLAY)
    netlink.add_vxlan("eth0", _LINK, _PORT, peers)
    # Some networks drop fragments.
    netlink.set_mtu(_LINK, mtu_of(_UNDERLAY) - _HEADERS_BYTES)
    for each in (index, _LINK):
        netlink.forgo_link_local(each)
    netlink.set_link(index, UP)
    for neighbour, _, flags, mac, _, link in neighbours:
        if link == "eth0" and int(flags, 16) & _IS_PERMANENT:
            netlink.add_neighbour(index, neighbour, bytes.fromhex(mac.replace(":", "")))
    for peer in peers:
        netlink.add_host_route(index, peer, _gateway(peer, routes))
    netlink.set_link(_LINK, UP, mac=mac_of(address))
    netlink.add_address(_LINK, address, prefix)
    netlink.close()


def _table(name: str) -> list[list[str]]:
    with open(f"/proc/net/{name}") as file:
        return [line.split() for line in file][1:]


def _gateway(peer: str, routes: list[list[str]]) -> str | None:
    """That of the most specific route."""
    number = int.from_bytes(socket.inet_aton(peer), sys.byteorder)
    ways = [(int(row[7], 16), int(row[1], 16), int(row[2], 16)) for row in routes if row[0] == "eth0"]
    fitting = [(mask.bit_count(), gateway) for mask, target, gateway in ways if number & mask == target]
    gateway = max(fitting, default=(0, 0))[1]
    return socket.inet_ntoa(gateway.to_bytes(4, sys.byteorder)) if gateway else None

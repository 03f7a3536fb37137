"""Shapes a node's network, starting from the `lo` and `eth0` that either runtime hands over."""

from __future__ import annotations

import contextlib
import socket

from distlab.agent.linux.netlink import NO_ARP, UP, Netlink, mac_of
from distlab.agent.loop import Loop
from distlab.agent.net.relay import Relay
from distlab.protocol.requests import NetworkSettings

_LOOPBACK = 1


def configure(loop: Loop, settings: NetworkSettings) -> Relay | None:
    """Returns the relay, if the settings ask for a link that can be disturbed."""
    address, prefix = settings["address"], settings["prefix"]
    dead_address = settings["dead_address"]
    name = "eth1" if dead_address else "eth0"
    netlink = Netlink()
    with contextlib.suppress(OSError):
        netlink.remove_default_route()
    index = socket.if_nametoindex("eth0")
    relay = None
    if settings["has_relay"]:
        netlink.remove_address(index, address, prefix)
        netlink.set_link(index, 0)
        netlink.set_link(index, UP | NO_ARP, name="uplink", mac=b"\x02\x43" + mac_of(address)[2:])
        index += 1
        netlink.add_veth("relay", name, peer_index=index)
        netlink.set_link(socket.if_nametoindex("relay"), UP | NO_ARP)
        netlink.set_link(index, UP, mac=mac_of(address))
        netlink.add_address(index, address, prefix)
        relay = Relay(loop, "relay", "uplink")
    elif dead_address:
        netlink.set_link(index, 0)
        netlink.set_link(index, UP, name=name)
    if dead_address:
        first_free = min(set(range(2, 100)) - {number for number, _ in socket.if_nameindex()})
        netlink.add_veth("deadend", "eth0", peer_index=first_free)
        netlink.set_link(first_free, UP)
        netlink.add_address(first_free, dead_address, prefix)
    for neighbour in settings["neighbours"]:
        netlink.add_neighbour(index, neighbour)
    # Programs find their own address by asking for a UDP route to a public one. That gets an answer here,
    # while what is sent goes no further than `lo`, and TCP to the outside fails at once.
    with contextlib.suppress(OSError):
        netlink.refuse_tcp_outside()
        netlink.add_default_route(_LOOPBACK, dead_address or address)
    netlink.close()
    return relay

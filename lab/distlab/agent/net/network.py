"""Shapes a node's network, starting from the `lo` and `eth0` that the runtime hands over."""

from __future__ import annotations

import contextlib
import socket

from distlab.agent.linux.netlink import NO_ARP, UP, Netlink, mac_of, mtu_of
from distlab.agent.loop import Loop
from distlab.agent.net.relay import Relay
from distlab.protocol.addresses import ipv6_for
from distlab.protocol.requests import NetworkSettings

_LOOPBACK = 1


def configure(loop: Loop, settings: NetworkSettings) -> Relay | None:
    """Returns the relay, if the settings ask for a link that can be disturbed."""
    address, prefix = settings["address"], settings["prefix"]
    dead_address = settings["dead_address"]
    name = "eth1" if dead_address else "eth0"
    netlink = Netlink()
    if 6 in settings["families"]:
        _allow_ipv6()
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
        netlink.forgo_link_local(index)
        netlink.set_mtu(index, mtu_of("uplink"))
        netlink.set_link(socket.if_nametoindex("relay"), UP | NO_ARP)
        netlink.set_link(index, UP, mac=mac_of(address))
        netlink.add_address(index, address, prefix)
        relay = Relay(loop, "relay", "uplink")
    elif dead_address:
        netlink.set_link(index, 0)
        netlink.set_link(index, UP, name=name)
    own = {4: address, 6: ipv6_for(address)}
    if 6 in settings["families"]:
        try:
            netlink.add_address(index, own[6], prefix)
        except OSError as error:
            raise OSError(f"this kernel gives a node no IPv6 ({error.strerror}); it may have ipv6.disable=1") from None
    if 4 not in settings["families"]:
        netlink.remove_address(index, address, prefix)
    if dead_address:
        first_free = min(set(range(2, 100)) - {number for number, _ in socket.if_nameindex()})
        netlink.add_veth("deadend", "eth0", peer_index=first_free)
        netlink.forgo_link_local(first_free)
        netlink.set_link(first_free, UP)
        netlink.add_address(first_free, dead_address, prefix)
    for neighbour in settings["neighbours"]:
        for family in settings["families"]:
            netlink.add_neighbour(index, neighbour if family == 4 else ipv6_for(neighbour))
    # Programs find their own address by asking for a UDP route to a public one. That gets an answer here,
    # while what is sent goes no further than `lo`, and TCP to the outside fails at once. IPv6 cannot be routed to
    # `lo`, so that goes as far as the cluster's own switch.
    if dead_address:
        own[6 if ":" in dead_address else 4] = dead_address
    for family in settings["families"]:
        with contextlib.suppress(OSError):
            netlink.refuse_tcp_outside(socket.AF_INET if family == 4 else socket.AF_INET6)
            netlink.add_default_route(_LOOPBACK if family == 4 else index, own[family])
    netlink.close()
    return relay


def _allow_ipv6() -> None:
    """With no link-local address, whose announcements would flood the bridge. In a container the engine has done it."""
    for link in ("default", "eth0"):
        for name, value in (("addr_gen_mode", "1"), ("disable_ipv6", "0")):
            with contextlib.suppress(OSError), open(f"/proc/sys/net/ipv6/conf/{link}/{name}", "w") as file:
                file.write(value)

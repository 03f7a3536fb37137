"""The few rtnetlink requests that make a node's network, without `ip` or any library."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct

_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR, _NEW_RULE = 16, 20, 24, 28, 32
_REQUEST_WITH_ACK, _CREATE = 0x5, 0x600
_NO_DUPLICATES, _BRIDGE_FAMILY, _PERMANENT = 2, 7, 0x80
UP, NO_ARP = 0x1, 0x80
_MAC, _NAME, _MTU, _MASTER, _LINK_INFO, _NAMESPACE_FD = 1, 3, 4, 10, 18, 28


def _attribute(kind: int, value: bytes | str | int) -> bytes:
    if isinstance(value, str):
        value = value.encode() + b"\0"
    elif isinstance(value, int):
        value = struct.pack("I", value)
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _link(index: int = 0, flags: int = 0, change: int = 0) -> bytes:
    return struct.pack("BxHiII", 0, 0, index, flags, change)


def _parse(address: str) -> tuple[int, bytes]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return family, socket.inet_pton(family, address)


def mac_of(address: str) -> bytes:
    """A node's MAC follows from its address, as Docker's do, so any node can work out any other's."""
    return b"\x02\x42" + _parse(address)[1][-4:]


def mtu_of(name: str) -> int:
    get_mtu = 0x8921
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return int(struct.unpack_from("i", fcntl.ioctl(probe, get_mtu, name.encode().ljust(40, b"\0")), 16)[0])


class Netlink:
    """Acts on the network namespace in which it was made."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)

    def close(self) -> None:
        self._socket.close()

    def _request(self, kind: int, body: bytes, what: str, flags: int = _CREATE) -> None:
        self._socket.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_WITH_ACK | flags, 0, 0) + body)
        if error := -struct.unpack_from("i", self._socket.recv(4096), 16)[0]:
            raise OSError(error, f"{what}: {os.strerror(error)}")

    def add_bridge(self, name: str, index: int) -> None:
        body = _link(index, UP, UP) + _attribute(_NAME, name) + _attribute(_LINK_INFO, _attribute(1, "bridge"))
        self._request(_NEW_LINK, body, f"making the bridge {name}")

    def add_vxlan(self, name: str, index: int, port: int, peers: list[str]) -> None:
        """A link whose frames go to these addresses by UDP. It is down."""
        number, udp_port = 1, 15
        settings = _attribute(number, 1) + _attribute(udp_port, port.to_bytes(2, "big"))
        info = _attribute(1, "vxlan") + _attribute(2, settings)
        self._request(
            _NEW_LINK, _link(index) + _attribute(_NAME, name) + _attribute(_LINK_INFO, info), "making a VXLAN"
        )
        create_or_append, own_table = 0xC00, 2
        for peer in peers:
            # The entries for the MAC of zeros get each frame whose receiver is not known yet.
            body = struct.pack("BxxxiHBB", _BRIDGE_FAMILY, index, _PERMANENT, own_table, 0)
            body += _attribute(1, _parse(peer)[1]) + _attribute(2, bytes(6))
            self._request(_NEW_NEIGHBOUR, body, f"adding the peer {peer}", create_or_append)

    def add_veth(
        self, name: str, peer: str, *, bridge: int = 0, peer_index: int = 0, peer_namespace: int | None = None
    ) -> None:
        """Makes a pair whose first end is up."""
        peer_body = _link(peer_index) + _attribute(_NAME, peer)
        if peer_namespace is not None:
            peer_body += _attribute(_NAMESPACE_FD, peer_namespace)
        info = _attribute(1, "veth") + _attribute(2, _attribute(1, peer_body))
        # The kernel heeds the peer's index only if the first end has one too.
        index = peer_index + 5000 if peer_index else 0
        body = _link(index, UP, UP) + _attribute(_NAME, name) + _attribute(_LINK_INFO, info)
        self._request(_NEW_LINK, body + (_attribute(_MASTER, bridge) if bridge else b""), f"making the link {name}")

    def set_link(self, index: int, flags: int, *, name: str | None = None, mac: bytes | None = None) -> None:
        body = _link(index, flags, UP | NO_ARP)
        body += (_attribute(_NAME, name) if name else b"") + (_attribute(_MAC, mac) if mac else b"")
        self._request(_NEW_LINK, body, f"changing link {index}", 0)

    def set_mtu(self, index: int, mtu: int) -> None:
        self._request(_NEW_LINK, _link(index) + _attribute(_MTU, mtu), f"changing link {index}", 0)

    def forgo_link_local(self, index: int) -> None:
        """For a pod, whose settings under /proc/sys cannot be changed. The link must be down."""
        by_family, address_mode, none = 26, 8, b"\1"
        body = _link(index) + _attribute(by_family, _attribute(socket.AF_INET6, _attribute(address_mode, none)))
        with contextlib.suppress(OSError):  # The kernel has no IPv6.
            self._request(_NEW_LINK, body, f"changing link {index}", 0)

    def _address(self, index: int, address: str, prefix: int) -> bytes:
        """`prefix` counts within the last four bytes."""
        family, packed = _parse(address)
        # To look for duplicates would keep an IPv6 address unusable for a second.
        head = struct.pack(
            "BBBBI", family, prefix + 8 * (len(packed) - 4), _NO_DUPLICATES * (len(packed) > 4), 0, index
        )
        return head + _attribute(1, packed) + _attribute(2, packed)

    def add_address(self, index: int, address: str, prefix: int) -> None:
        self._request(_NEW_ADDRESS, self._address(index, address, prefix), f"adding the address {address}")

    def remove_address(self, index: int, address: str, prefix: int) -> None:
        self._request(_NEW_ADDRESS + 1, self._address(index, address, prefix), f"removing {address}", 0)

    def add_neighbour(self, index: int, address: str, mac: bytes | None = None) -> None:
        family, packed = _parse(address)
        body = struct.pack("BxxxiHBB", family, index, _PERMANENT, 0, 0)
        body += _attribute(1, packed) + _attribute(2, mac or mac_of(address))
        self._request(_NEW_NEIGHBOUR, body, f"adding the neighbour {address}")

    def _route(self, scope: int, kind: int, family: int = socket.AF_INET) -> bytes:
        main_table, static = 254, 4
        return struct.pack("8BI", family, 0, 0, 0, main_table, static if kind else 0, scope, kind, 0)

    def add_host_route(self, index: int, address: str, gateway: str | None) -> None:
        """The gateway is taken to be on the link, whatever its address."""
        main_table, static, link_scope, unicast, on_link = 254, 4, 253, 1, 4
        scope, flags = (0, on_link) if gateway else (link_scope, 0)
        body = struct.pack("8BI", socket.AF_INET, 32, 0, 0, main_table, static, scope, unicast, flags)
        body += _attribute(1, _parse(address)[1]) + _attribute(4, index)
        body += _attribute(5, _parse(gateway)[1]) if gateway else b""
        self._request(_NEW_ROUTE, body, f"adding a route to {address}")

    def remove_default_route(self) -> None:
        self._request(_NEW_ROUTE + 1, self._route(255, 0), "removing the default route", 0)

    def add_default_route(self, index: int, source: str) -> None:
        family, packed = _parse(source)
        body = self._route(253, 1, family) + _attribute(4, index) + _attribute(7, packed)
        self._request(_NEW_ROUTE, body, "adding the default route")

    def refuse_tcp_outside(self, family: int) -> None:
        """Two rules: use any route but the default one, and failing that refuse TCP."""
        to_table, unreachable, priority, suppress_prefix, protocol = 1, 7, 6, 14, 22
        rule = struct.pack("8BI", family, 0, 0, 0, 254, 0, 0, to_table, 0)
        self._request(_NEW_RULE, rule + _attribute(priority, 100) + _attribute(suppress_prefix, 0), "adding a rule")
        rule = struct.pack("8BI", family, 0, 0, 0, 0, 0, 0, unreachable, 0) + _attribute(priority, 200)
        self._request(_NEW_RULE, rule + _attribute(protocol, bytes([socket.IPPROTO_TCP])), "adding a rule")

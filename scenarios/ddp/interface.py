"""Finds the network interface that leads to the other nodes.

Left alone, gloo listens on whatever the node's own name resolves to: often loopback, or a management network.
"""

import contextlib
import fcntl
import os
import socket

import torch.distributed as dist

SIOCGIFADDR = 0x8915


def choose_interface(store: dist.Store) -> None:
    if os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        return
    if os.environ["GROUP_RANK"] == "0":
        # Here MASTER_ADDR is the node's own name, so ask the way to another node instead.
        address = own_address_towards(store.get("another node").decode())
    else:
        address = own_address_towards(os.environ["MASTER_ADDR"])
        store.set("another node", address)
    if name := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def own_address_towards(host: str) -> str:
    # IPv4 where the host has it, since the other nodes may have no IPv6.
    family, *_, place = min(socket.getaddrinfo(host, 9))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)  # For UDP this only looks up the route.
        return probe.getsockname()[0]


def interface_with(address: str) -> str | None:
    if ":" in address:
        wanted = socket.inet_pton(socket.AF_INET6, address).hex()
        with open("/proc/net/if_inet6") as table:
            return next((line.split()[-1] for line in table if line.startswith(wanted)), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                if fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == socket.inet_aton(address):
                    return name
    return None

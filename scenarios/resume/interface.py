"""Keeps gloo on IPv4 where a node has that. It takes a name's first address, and all nodes need the same family."""

import contextlib
import fcntl
import os
import socket

SIOCGIFADDR = 0x8915


def prefer_ipv4() -> None:
    own = {address[0] for *_, address in socket.getaddrinfo(socket.gethostname(), None)}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                if socket.inet_ntoa(fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]) in own:
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

"""The cluster's switch: a bridge in a container of its own, to which it connects each node by a veth pair.

An engine network would cost more than all else in bringing a node up, and would touch the host's firewall and
routes. This module runs in containers, and needs only the standard library.
"""

from __future__ import annotations

import os
import socket
import sys

from distlab.agent.linux.netlink import Netlink

FOLDER = "/.distlab/switch"
"""A volume that all of a cluster's containers share."""
SOCKET = f"{FOLDER}/socket"
PLUGGED = b"plugged"
_BRIDGE = 50


def main() -> None:
    """Serves as many nodes as the argument says, and lasts until standard input closes."""
    import select

    os.chmod(FOLDER, 0o700)
    netlink, failure = Netlink(), b""
    try:
        netlink.add_bridge("switch", _BRIDGE)
    except OSError as error:
        failure = str(error).encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(SOCKET)
        server.listen(socket.SOMAXCONN)
        for _ in range(int(sys.argv[1])):
            if 0 in select.select([0, server.fileno()], [], [])[0]:
                return
            with server.accept()[0] as line:
                link, (namespace,), _, _ = socket.recv_fds(line, 16, 1)
                line.send(failure or _plug(netlink, int(link), namespace))
    os.unlink(SOCKET)
    os.read(0, 1)


def _plug(netlink: Netlink, link: int, namespace: int) -> bytes:
    try:
        netlink.add_veth(f"port{link}", "eth0", bridge=_BRIDGE, peer_index=link, peer_namespace=namespace)
    except OSError as error:
        return str(error).encode()
    finally:
        os.close(namespace)
    return PLUGGED

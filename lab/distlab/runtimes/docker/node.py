"""Process 1 of a node's container: it has the switch plug it in, and then becomes the agent."""

from __future__ import annotations

import select
import socket
import sys
from typing import NoReturn

from distlab.agent import main as agent
from distlab.agent.linux.netlink import UP, Netlink, mac_of
from distlab.runtimes.docker.switch import PLUGGED, SOCKET

_LOOPBACK = 1
_POLL_MS, _PATIENCE_MS = 10, 120_000


def main() -> NoReturn:
    address, prefix, link = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with _reach_switch() as line, open("/proc/self/ns/net") as namespace:
        socket.send_fds(line, [str(link).encode()], [namespace.fileno()])
        if (answer := line.recv(4096)) != PLUGGED:
            sys.exit(f"the switch could not connect it: {answer.decode() or 'it died'}")
    own = Netlink()
    own.set_link(_LOOPBACK, UP)
    own.set_link(link, UP, mac=mac_of(address))
    own.add_address(link, address, prefix)
    own.close()
    agent.main()


def _reach_switch() -> socket.socket:
    line, lab = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), select.poll()
    # With no events asked for, this still tells of a hang-up.
    lab.register(0, 0)
    for _ in range(_PATIENCE_MS // _POLL_MS):
        if line.connect_ex(SOCKET) == 0:
            return line
        if lab.poll(_POLL_MS):
            break
    sys.exit("the cluster's switch did not start")

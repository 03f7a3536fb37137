"""The lab's end of a byte stream to a process in a node."""

from __future__ import annotations

from collections.abc import Callable

from distlab.cluster.connection import Connection
from distlab.protocol.reports import TunnelOpened
from distlab.protocol.requests import ToTunnel


class Tunnel:
    def __init__(self, connection: Connection, node: str, opening: TunnelOpened) -> None:
        self._connection = connection
        self._serial = opening.tunnel
        self.node = node
        self.opening = opening
        """Its kind says what the tunnel is for."""
        self.is_open = True
        self.on_data: Callable[[bytes], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None

    def send(self, data: bytes) -> None:
        self._connection.tell(self.node, ToTunnel(tunnel=self._serial, payload=data))

    def resize(self, rows: int, columns: int) -> None:
        self._connection.tell(self.node, ToTunnel(tunnel=self._serial, size=[rows, columns]))

    def signal(self, name: str) -> None:
        """Signals the process that opened the tunnel, and none of its descendants."""
        self._connection.tell(self.node, ToTunnel(tunnel=self._serial, signal=name))

    def end_input(self) -> None:
        """The process reads to the end of what was sent, and can still answer."""
        self._connection.tell(self.node, ToTunnel(tunnel=self._serial, ends_input=True))

    def close(self) -> None:
        """What was sent is still delivered."""
        self._connection.tell(self.node, ToTunnel(tunnel=self._serial, closes=True))

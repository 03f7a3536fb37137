"""The lab's end of a byte stream to a process in a node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distlab.cluster.connection import Connection


class Tunnel:
    def __init__(self, connection: Connection, node: str, serial: int, request: dict[str, Any]) -> None:
        self._connection = connection
        self._serial = serial
        self.node = node
        self.request = request
        """What the process said as it opened the tunnel, with its `purpose` and its `process`."""
        self.is_open = True
        self.on_data: Callable[[bytes], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None

    def send(self, data: bytes) -> None:
        self._connection.tell(self.node, "tunnel", data, tunnel=self._serial)

    def resize(self, rows: int, columns: int) -> None:
        self._connection.tell(self.node, "tunnel", tunnel=self._serial, size=[rows, columns])

    def signal(self, name: str) -> None:
        """Signals the process that opened the tunnel, and none of its descendants."""
        self._connection.tell(self.node, "tunnel", tunnel=self._serial, signal=name)

    def end_input(self) -> None:
        """The process reads to the end of what was sent, and can still answer."""
        self._connection.tell(self.node, "tunnel", tunnel=self._serial, end_input=True)

    def close(self) -> None:
        """What was sent is still delivered."""
        self._connection.tell(self.node, "tunnel", tunnel=self._serial, close=True)

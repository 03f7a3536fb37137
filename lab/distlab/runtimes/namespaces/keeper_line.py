"""A lab's line to a keeper."""

from __future__ import annotations

import contextlib
import select
import socket
import subprocess
import threading

from distlab.protocol.node_paths import kit_command
from distlab.runtimes.base import PACKAGE_FOLDER, System
from distlab.runtimes.namespaces.reception import READY

_PATIENCE_S = 30


class KeeperLine:
    def __init__(self, line: socket.socket, pid: int, reaper: threading.Thread | None = None) -> None:
        self._line = line
        self._reaper = reaper
        self.pid = pid

    @classmethod
    def to_new_keeper(cls, system: System, may_outlive_us: bool = False) -> KeeperLine:
        """Raises OSError with the reason why it could not start."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            # No other variable of the caller's may be in the memory of what becomes the nodes' process 1.
            # In a session of its own, Ctrl-C reaches only the lab, which then takes things down in order.
            process = subprocess.Popen(
                kit_command(system.python, "distlab.runtimes.namespaces.keeper", str(PACKAGE_FOLDER.parent)),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # Whoever reads the command's output would wait for the keeper too.
                stderr=subprocess.DEVNULL if may_outlive_us else None,
                env=system.agent_variables,
                cwd="/",
                start_new_session=True,
            )
        reaper = threading.Thread(target=process.wait, name="distlab keeper", daemon=True)
        reaper.start()
        keeper = cls(ours, process.pid, None if may_outlive_us else reaper)
        try:
            if (greeting := ours.recv(1 << 16)) != READY:
                raise OSError(greeting.decode() or "the keeper of the namespaces did not start")
        except BaseException:
            keeper.close()
            raise
        return keeper

    @property
    def is_open(self) -> bool:
        """A keeper says nothing after its greeting, so anything to read is its end."""
        poll = select.poll()
        poll.register(self._line, select.POLLIN)
        return not poll.poll(0)

    def send(self, request: bytes, *fds: int) -> None:
        socket.send_fds(self._line, [request], fds)

    def close(self) -> None:
        """Returns once the keeper has let go of this lab, or has ended for want of any."""
        with self._line, contextlib.suppress(OSError):
            self._line.settimeout(_PATIENCE_S)
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)
        if self._reaper:
            self._reaper.join()

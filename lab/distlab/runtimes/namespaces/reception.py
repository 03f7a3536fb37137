"""The keeper's side of its lines to labs: the one that started it, and later ones if it is kept."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import shutil
import socket
import struct
import time
from collections.abc import Generator, Iterator

READY = b"ready"
CLUSTER, LISTEN, STAY = b"cluster ", b"listen ", b"stay "
"""How a lab's requests begin. The first two go on with a folder, and the last with seconds."""
SOCKET = "keeper.sock"
# A keeper that has lost its folder, as to a cleaner of old files, can serve no one.
_LOOK_EVERY_S = 5.0


class Reception:
    def __init__(self, first: socket.socket) -> None:
        self._labs = [first]
        self._listener: socket.socket | None = None
        self._folder, self._folder_lock = "", -1
        self._stay_s = 0.0
        self.ledger: int | None = None
        first.send(READY)

    def clusters(self) -> Iterator[tuple[str, socket.socket]]:
        """The scratch folder and the line of each cluster that is asked for, until it is time to end."""
        busy_at = time.monotonic()
        while True:
            wait_s = _LOOK_EVERY_S if self._labs else min(_LOOK_EVERY_S, busy_at + self._stay_s - time.monotonic())
            ready = _readable([*self._labs, *filter(None, [self._listener])], max(0, wait_s))
            if self._labs:
                busy_at = time.monotonic()
            gone = []
            for line in ready:
                if line is self._listener:
                    self._admit(line)
                elif not (yield from self._serve(line)):
                    self._labs.remove(line)
                    gone.append(line)
            if not self._labs and (time.monotonic() >= busy_at + self._stay_s or not self._has_its_folder()):
                # A lab that waits for its line to close then knows that all is gone.
                self._labs = gone
                return self._close_down()
            for line in gone:
                line.close()

    def _admit(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as lab:
            pid, uid, _ = struct.unpack("iII", lab.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            # A process whose id can be seen from here is in a node, and a job must not choose what nodes see.
            if uid == os.getuid() and pid == 0 and self.ledger is not None:
                socket.send_fds(lab, [READY], [self.ledger])
                self._labs.append(lab.dup())

    def _serve(self, lab: socket.socket) -> Generator[tuple[str, socket.socket], None, bool]:
        """False if the lab has hung up."""
        try:
            request, fds, _, _ = socket.recv_fds(lab, 8192, 3)
        except OSError:
            return False
        if request.startswith(CLUSTER):
            with socket.socket(fileno=fds[0]) as line:
                yield os.fsdecode(request.removeprefix(CLUSTER)), line
        elif request.startswith(LISTEN):
            self._folder = os.fsdecode(request.removeprefix(LISTEN))
            self._listener, self._folder_lock, self.ledger = socket.socket(fileno=fds[0]), fds[1], fds[2]
            self._listener.setblocking(False)
        elif request.startswith(STAY):
            self._stay_s = float(request.removeprefix(STAY))
        return bool(request)

    def _has_its_folder(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._folder), os.fstat(self._folder_lock))
        except OSError:
            return False

    def _close_down(self) -> None:
        if self._listener is None:
            return
        # First, or a lab that holds the lock would wait for a greeting for ever.
        self._listener.close()
        with contextlib.suppress(OSError), locked(os.path.dirname(self._folder)):
            if self._has_its_folder():
                shutil.rmtree(self._folder, ignore_errors=True)


def _readable(lines: list[socket.socket], wait_s: float) -> list[socket.socket]:
    poll = select.poll()
    for line in lines:
        poll.register(line, select.POLLIN)
    ready = dict(poll.poll(wait_s * 1000))
    return [line for line in lines if line.fileno() in ready]


@contextlib.contextmanager
def locked(root: str | os.PathLike[str]) -> Iterator[None]:
    """Kept keepers' folders are made and removed under this lock."""
    fd = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)

"""Reaches an engine behind ssh or TLS through the `docker` command, and offers it as a local socket.

An agent's stream is read and written by two threads at once, which the SDK's ssh and TLS sockets do not allow.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time

from distlab.base.caller import Caller
from distlab.base.errors import LabError

_DIAL = ("docker", "system", "dial-stdio")
# sshd begins to drop connections once ten are waiting to log in.
_PAUSE_S = 0.1


class EngineProxy:
    def __init__(self, caller: Caller) -> None:
        if caller.which(_DIAL[0]) is None:
            raise LabError("an engine behind ssh or TLS needs the `docker` command, which is not on the PATH")
        # A socket's path must be short, and TMPDIR may not be.
        self._folder = tempfile.mkdtemp(prefix="distlab-", dir="/tmp")
        self.url = f"unix://{self._folder}/engine"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(f"{self._folder}/engine")
        self._server.listen(socket.SOMAXCONN)
        self._variables = caller.variables
        self._is_closed = False
        self._latest: threading.Thread | None = None
        threading.Thread(target=self._serve, name="distlab proxy", daemon=True).start()

    def _serve(self) -> None:
        with self._server, open(f"{self._folder}/errors", "ab") as errors:
            while True:
                with self._server.accept()[0] as line:
                    if self._is_closed:
                        return
                    # In a session of its own, it outlives a Ctrl-C, after which the cluster is still to be removed.
                    fd = line.fileno()
                    process = subprocess.Popen(
                        _DIAL, stdin=fd, stdout=fd, stderr=errors, env=self._variables, start_new_session=True
                    )
                    self._latest = threading.Thread(target=process.wait, daemon=True)
                    self._latest.start()
                time.sleep(_PAUSE_S)

    def complaint(self) -> str:
        """The command hangs up first, and then says why."""
        if self._latest:
            self._latest.join(10)
        with contextlib.suppress(OSError), open(f"{self._folder}/errors", errors="replace") as errors:
            return " ".join(errors.read().split())[-400:]
        return ""

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as wake:
            wake.connect(os.path.join(self._folder, "engine"))
        shutil.rmtree(self._folder, ignore_errors=True)

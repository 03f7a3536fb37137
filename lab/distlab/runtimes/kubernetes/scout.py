"""What the two pods of a survey run. One listens, and the other describes the image and tries to reach it."""

from __future__ import annotations

import marshal
import os
import socket
import subprocess
import sys
import threading
import time
import traceback

from distlab.protocol.node_paths import PACKAGE

_PORT = 7000
# A new pod's policy may take a moment to hold.
_GRACE_S, _NO_ANSWER_S = 1.0, 1.5


def main(describing: list[str] | None, outsider: str | None) -> None:
    """It ends when the lab hangs up. After that nothing reads its output, and a write would wait for ever."""
    threading.Thread(target=_work, args=(describing, outsider), daemon=True).start()
    os.read(0, 1)
    os._exit(0)


def _work(describing: list[str] | None, outsider: str | None) -> None:
    try:
        if describing is None or outsider is None:
            with socket.create_server(("", _PORT)):
                _answer(None)
                threading.Event().wait()
        else:
            _look_around(describing, outsider)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _look_around(describing: list[str], outsider: str) -> None:
    """It describes the image first, so that the lab can ask for the nodes' pods while it does the rest."""
    began = time.monotonic()
    with open("/proc/self/environ", errors="surrogateescape") as environ:
        variables = dict(entry.partition("=")[::2] for entry in environ.read().split("\0") if entry)
    argv = [sys.executable, *describing]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as describer:
        assert describer.stdout
        output = ""
        while (line := describer.stdout.readline()) and not line.startswith("DESCRIPTION "):
            output += line
        _answer((output + line, variables))
        describer.stdout.read()
    compiled = {}
    for parent, _, names in os.walk(PACKAGE):
        for path in (f"{parent}/{name}" for name in names if name.endswith(".pyc")):
            with open(path, "rb") as file:
                compiled[path] = file.read()
    while (is_open := _can_reach(outsider)) and time.monotonic() - began < _GRACE_S:
        time.sleep(0.1)
    _answer((compiled, is_open))


def _can_reach(address: str) -> bool:
    with socket.socket() as line:
        line.settimeout(_NO_ANSWER_S)
        return line.connect_ex((address, _PORT)) == 0


def _answer(value: object) -> None:
    data = marshal.dumps(value, 4)  # type: ignore[arg-type]
    sys.stdout.buffer.write(len(data).to_bytes(4, "big") + data)
    sys.stdout.buffer.flush()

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
            _answer(_look_around(describing, outsider))
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _look_around(describing: list[str], outsider: str) -> tuple[str, dict[str, str], dict[str, bytes], bool]:
    began = time.monotonic()
    done = subprocess.run([sys.executable, *describing], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    compiled = {}
    for parent, _, names in os.walk(PACKAGE):
        for path in (f"{parent}/{name}" for name in names if name.endswith(".pyc")):
            with open(path, "rb") as file:
                compiled[path] = file.read()
    with open("/proc/self/environ", errors="surrogateescape") as file:
        variables = dict(entry.partition("=")[::2] for entry in file.read().split("\0") if entry)
    while (is_open := _can_reach(outsider)) and time.monotonic() - began < _GRACE_S:
        time.sleep(0.1)
    return done.stdout.decode(errors="replace"), variables, compiled, is_open


def _can_reach(address: str) -> bool:
    with socket.socket() as line:
        line.settimeout(_NO_ANSWER_S)
        return line.connect_ex((address, _PORT)) == 0


def _answer(value: object) -> None:
    data = marshal.dumps(value, 4)  # type: ignore[arg-type]
    sys.stdout.buffer.write(len(data).to_bytes(4, "big") + data)
    sys.stdout.buffer.flush()

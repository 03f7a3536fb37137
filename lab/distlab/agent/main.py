"""The agent's life: it serves the lab's requests, and exits when their stream closes, taking its node with it."""

from __future__ import annotations

import os
import resource
import signal
import sys
import traceback
from typing import NoReturn

from distlab.agent.loop import Loop
from distlab.agent.node import Node
from distlab.protocol import requests, wire
from distlab.protocol.message import build
from distlab.protocol.reports import Crashed


class _Server:
    def __init__(self, loop: Loop, unseeded: list[str], templates: list[int]) -> None:
        self._loop = loop
        self._unseeded = unseeded
        self._templates = templates
        self._decoder = wire.Decoder()
        self._node: Node | None = None

    def on_data(self, data: bytes) -> None:
        for tag, fields in self._decoder.feed(data):
            request = build(requests.KINDS, tag, fields)
            if isinstance(request, requests.SetUp):
                self._node = Node(self._loop, request, self._templates)
                self._loop.reply(request, requests.Greeting(unseeded=self._unseeded))
            else:
                assert self._node is not None
                self._node.serve(request)


def serve(read_fd: int, write_fd: int, unseeded: list[str], templates: list[int]) -> NoReturn:
    """`unseeded` is for the `Greeting`, and `templates` lead to shared warm interpreters."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(0o022)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    loop = Loop(read_fd, write_fd)
    try:
        loop.run(_Server(loop, unseeded, templates).on_data)
    except Exception as error:
        loop.send(Crashed(reason=str(error) if isinstance(error, OSError) else traceback.format_exc()))
        loop.flush()
    finally:
        os._exit(1)


def main() -> NoReturn:
    """Serves on standard input and output, which jobs and stray prints must then not reach."""
    read_fd, write_fd = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    serve(read_fd, write_fd, [], [])

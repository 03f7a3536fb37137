"""The user's end of a shell on a node."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading

from distlab.base.errors import LabError
from distlab.interactive import terminal
from distlab.interactive.listing import Listing
from distlab.interactive.shell_messages import KINDS, OpenShell, Resize, ShellData, ShellEnded
from distlab.protocol import wire
from distlab.protocol.message import build

_SCREEN = 1
_GONE = "the cluster has gone: its run has ended"


def enter(listing: Listing, node: str, argv: list[str]) -> int:
    """Runs a command on a node, or else a shell, and returns its exit status. Pipes get no pseudo-terminal."""
    is_terminal = terminal.has_terminal() and os.isatty(_SCREEN)
    size = terminal.window_size() if is_terminal else None
    with socket.socket(socket.AF_UNIX) as line, terminal.raw_keys() if is_terminal else contextlib.nullcontext():
        try:
            with listing.address() as address:
                line.connect(address)
            line.sendall(wire.encode(OpenShell(node=node, argv=argv, size=size, term=os.getenv("TERM", "dumb"))))
        except OSError:
            raise LabError(_GONE) from None
        is_over = threading.Event()
        sender = threading.Thread(target=_send_input, args=(line, size, is_over), daemon=True)
        sender.start()
        try:
            return _show_output(line)
        finally:
            is_over.set()
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            sender.join()


def _send_input(line: socket.socket, size: list[int] | None, is_over: threading.Event) -> None:
    with contextlib.suppress(OSError):
        is_in_background = os.isatty(terminal.KEYBOARD) and not terminal.has_terminal()
        while not is_over.is_set() and not is_in_background and (data := terminal.typed(0.1)) is not None:
            if data:
                line.sendall(wire.encode(ShellData(payload=data)))
            if size and size != terminal.window_size():
                line.sendall(wire.encode(Resize(size=(size := terminal.window_size()))))
        line.sendall(wire.encode(ShellData()))


def _show_output(line: socket.socket) -> int:
    decoder = wire.Decoder()
    while True:
        # A signal may reach another thread, and then wakes no one.
        if not select.select([line], [], [], 0.5)[0]:
            continue
        try:
            received = line.recv(1 << 16)
        except OSError:
            received = b""
        if not received:
            raise LabError(_GONE)
        for message in (build(KINDS, tag, fields) for tag, fields in decoder.feed(received)):
            if isinstance(message, ShellEnded):
                return message.status if message.status >= 0 else 128 - message.status
            if isinstance(message, ShellData):
                terminal.write_all(_SCREEN, message.payload)

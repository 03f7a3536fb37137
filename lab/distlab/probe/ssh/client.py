"""`ssh`: has the lab run a command on another node, and carries its streams and its status."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import contextlib
import os
import sys

from distlab.probe import channel
from distlab.probe.slurm import frames
from distlab.probe.ssh.arguments import Arguments
from distlab.probe.ssh.streams import read_some, write_all
from distlab.protocol import ssh
from distlab.protocol.events import Remark
from distlab.protocol.reports import SshTunnel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_ASKS_NO_HOST = "GQV"
_FORWARDS = "DLRWw"


def main() -> None:
    for number in (_signal.SIGPIPE, _signal.SIGINT):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        call = Arguments(sys.argv[1:])
    except ValueError as error:
        _fail(str(error))
    if not call.host or call.flags.keys() & set(_ASKS_NO_HOST):
        _leave_to_real_ssh("usage: ssh [options] destination [command [argument ...]]")
    forward = next((f"-{letter}" for letter in _FORWARDS if letter in call.flags), None)
    opening = SshTunnel(
        address=_address_of(call.host),
        port=call.port,
        timeout_s=call.timeout_s,
        command=":" if forward or call.flags.keys() & {"N", "O"} else call.command,
        is_subsystem="s" in call.flags,
        hangs_up=call.flags.get("t", "").startswith("tt"),
        env=dict(os.environ),
    )
    tunnel = channel.open_tunnel(opening)
    for label, data in frames.receive(tunnel):
        if label == ssh.USE_REAL_SSH:
            _leave_to_real_ssh(f"ssh: connect to host {call.host} port {call.port}: Network is unreachable")
        elif label == ssh.NO_ANSWER:
            _fail(f"ssh: connect to host {call.host} port {call.port}: {data.decode()}")
        elif label == ssh.OPENED and forward:
            text = f"{ssh.REFUSAL} forwarding with {forward}"
            channel.emit(Remark(kind="launcher", message=text, code="ssh-unsupported"))
            _fail(f"distlab: {text}")
        elif label == ssh.OPENED:
            if "f" in call.flags and os.fork():
                os._exit(0)
            _thread.start_new_thread(_send_input, (tunnel, bool(call.flags.keys() & {"n", "f"})))
        elif label == ssh.EXITED:
            os._exit(int(data))
        else:
            write_all(int(label), data)
    _fail(f"Connection to {call.host} closed by remote host.")


def _address_of(host: str) -> str:
    try:
        return str(_socket.getaddrinfo(os.fsencode(host), None)[0][4][0]).removeprefix("::ffff:")
    except OSError:
        # It may be an alias in the job's own ssh_config.
        _leave_to_real_ssh(f"ssh: Could not resolve hostname {host}: Name or service not known")


def _send_input(tunnel: _socket.socket, is_empty: bool) -> None:
    with contextlib.suppress(OSError):
        while not is_empty and (data := read_some(0)):
            tunnel.sendall(frames.pack(ssh.INPUT, data), _socket.MSG_NOSIGNAL)
    with contextlib.suppress(OSError):
        tunnel.sendall(frames.pack(ssh.INPUT), _socket.MSG_NOSIGNAL)


def _leave_to_real_ssh(otherwise: str) -> NoReturn:
    for folder in os.get_exec_path():
        if folder != ssh.PROGRAMS:
            with contextlib.suppress(OSError):
                os.execv(f"{folder}/ssh", ["ssh", *sys.argv[1:]])
    _fail(otherwise)


def _fail(message: str) -> NoReturn:
    write_all(2, os.fsencode(f"{message}\n"))
    os._exit(ssh.FAILURE_STATUS)

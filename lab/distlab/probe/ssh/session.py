"""The far end of one `ssh` call. It exits with 0, since the command's status is for the caller to act on."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import contextlib
import os
import select
import sys

from distlab.probe import channel
from distlab.probe.slurm import frames
from distlab.probe.ssh.streams import write_all
from distlab.protocol import ssh
from distlab.protocol.pipes import SESSION_PIPE_MODE, output_pipe
from distlab.protocol.reports import SshSessionTunnel

_LISTENING = "0A"
_SFTP_FOLDERS = ("/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh")


def main() -> None:
    ticket, port, mode, command = sys.argv[1:]
    tunnel = channel.open_tunnel(SshSessionTunnel(ticket=int(ticket)))
    if _has_listener(int(port)):
        tunnel.sendall(frames.pack(ssh.USE_REAL_SSH))
        return
    (stdin, to_stdin), stdout, stderr = os.pipe(), output_pipe(SESSION_PIPE_MODE), output_pipe(SESSION_PIPE_MODE)
    streams = (stdin, stdout[1], stderr[1])
    if (pid := os.fork()) == 0:
        _become_shell(_subsystem(command) if mode == "subsystem" else command, streams)
    for fd in streams:
        os.close(fd)
    with contextlib.suppress(OSError):
        tunnel.sendall(frames.pack(ssh.OPENED))
        _thread.start_new_thread(_take_input, (tunnel, to_stdin, pid if mode == "terminal" else None))
        labels = {stdout[0]: ssh.OUTPUT, stderr[0]: ssh.ERRORS}
        while labels:
            for fd in select.select(list(labels), [], [])[0]:
                if data := os.read(fd, 1 << 16):
                    tunnel.sendall(frames.pack(labels[fd], data))
                else:
                    del labels[fd]
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        tunnel.sendall(frames.pack(ssh.EXITED, b"%d" % (status if status >= 0 else ssh.FAILURE_STATUS)))
    os._exit(0)


def _has_listener(port: int) -> bool:
    """Then the job has a daemon of its own."""
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            if any(row[1].endswith(f":{port:04X}") and row[3] == _LISTENING for row in map(str.split, rows)):
                return True
    return False


def _subsystem(name: str) -> str:
    servers = (f"{folder}/sftp-server" for folder in _SFTP_FOLDERS if name == "sftp")
    return next(filter(os.path.exists, servers), "echo subsystem request failed on channel 0 >&2; exit 255")


def _become_shell(command: str, streams: tuple[int, int, int]) -> None:
    """With no command, the shell reads its commands from the input."""
    try:
        os.setsid()
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        with contextlib.suppress(OSError):
            os.chdir(os.environ["HOME"])
        shell = os.environ["SHELL"] = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        os.execv(shell, [os.path.basename(shell), *(["-c", command] if command else [])])
    finally:
        os._exit(127)


def _take_input(tunnel: _socket.socket, stdin: int, group_to_hang_up: int | None) -> None:
    """As under sshd, a command outlives its caller unless it asked for a terminal. Only its streams close."""
    with contextlib.suppress(OSError):
        for _, data in frames.receive(tunnel):
            with contextlib.suppress(BrokenPipeError):
                write_all(stdin, data) if data else os.close(stdin)
    if group_to_hang_up:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group_to_hang_up, _signal.SIGHUP)
    os._exit(0)

"""Starts a job's processes: as the caller, traced from their first instruction, with their own output."""

from __future__ import annotations

import fcntl
import os
import re
import signal
import termios
from typing import Any, NoReturn

from distlab.agent.linux import kernel, syscalls
from distlab.agent.process.output import OutputPipes
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import Tracer
from distlab.protocol.events import Identified
from distlab.protocol.pipes import output_pipe
from distlab.protocol.requests import Command, Spawn, User
from distlab.protocol.variables import expand_variables


class Spawner:
    def __init__(self, processes: ProcessTable, tracer: Tracer, output: OutputPipes, user: User) -> None:
        self._processes = processes
        self._tracer = tracer
        self._output = output
        self.user = user
        self.filter: bytes | None = None
        """The seccomp program, or None in a run that is not watched."""

    def spawn(self, request: Spawn, parent: NodeProcess | None = None, terminal: int | None = None) -> NodeProcess:
        """Starts `argv` with `env` in `cwd`. On a terminal it is the user's own shell, and is not watched."""
        argv = command_of(request)
        read_end, write_end = output_pipe() if terminal is None else (-1, terminal)
        gate, opener = os.pipe()
        is_watched = self.filter is not None and terminal is None
        pid = os.fork()
        if pid == 0:
            os.close(opener)
            stdin = os.open(os.devnull, os.O_RDONLY) if terminal is None else terminal
            self.become(argv, request, (stdin, write_end, write_end), gate, self.filter if is_watched else None)
        os.close(gate)
        os.close(write_end)
        try:
            return self.register(pid, request, parent, read_end, is_watched)
        finally:
            os.close(opener)

    def register(self, pid: int, request: Spawn, parent: NodeProcess | None, output: int, trace: bool) -> NodeProcess:
        process = self._processes.add(pid, request.job, parent, command_of(request))
        if request.identity:
            self._processes.identify(process, Identified(**request.identity))
        if output >= 0:
            self._output.adopt(output, process)
        if trace:
            self._tracer.seize(process)
        return process

    def become(
        self,
        argv: list[str],
        request: Command[Any],
        streams: tuple[int, int, int],
        gate: int | None = None,
        seccomp: bytes | None = None,
    ) -> NoReturn:
        """In a fork of the agent: turns into the command, once the other end of `gate` is closed."""
        try:
            os.setsid()
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
            if os.isatty(0):
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            kernel.become_user(*self.user)
            os.chdir(request.cwd)
            kernel.close_all_but({gate or 0})
            if gate is not None:
                os.read(gate, 1)
            if seccomp is not None:
                syscalls.install_filter(seccomp)
            else:
                kernel.allow_debuggers()
            os.execvpe(argv[0], argv, request.env)
        except BaseException as error:
            reason = re.sub(r"^\[Errno \d+\] ", "", str(error))
            reason = "command not found" if isinstance(error, FileNotFoundError) else reason
            os.write(2, os.fsencode(f"distlab: cannot run {argv[0]}: {reason}\n"))
        finally:
            os._exit(127)


def command_of(request: Spawn) -> list[str]:
    argv = request.argv
    return [expand_variables(word, request.env) for word in argv] if request.expands_variables else argv

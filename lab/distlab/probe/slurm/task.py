"""What Slurm does to a task, or to the batch script, between forking it and running it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from distlab.probe import channel
from distlab.protocol.pipes import ERROR_PIPE_MODE, output_pipe
from distlab.protocol.probe_channel import Hello

PROGRAMS = "DISTLAB_TASK_PROGRAMS"
"""The folder of the lab's Slurm programs. Only a task that has yet to be set up has this variable."""
INPUT = "DISTLAB_TASK_INPUT"
SPLIT = "DISTLAB_TASK_SPLIT"
"""Set if stdout and stderr go to different places. Otherwise they share a pipe, which keeps their order."""


def install(is_probed: bool = True) -> None:
    """A Python task does this itself, as a probe, so that it can be started warm."""
    environ = os.environ
    if (programs := environ.pop(PROGRAMS, None)) is None:
        return
    # First, since on a login node the real srun is there too.
    others = [each for each in environ.get("PATH", os.defpath).split(":") if each != programs]
    environ["PATH"] = ":".join([programs, *others])
    environ["SLURM_TASK_PID"] = str(os.getpid())
    _provide_temporary_folder()
    if path := environ.pop(INPUT, None):
        _replace(0, os.open(path, os.O_RDONLY))
    if environ.pop(SPLIT, None):
        read_end, write_end = output_pipe(ERROR_PIPE_MODE)
        channel.send(Hello(is_probed=is_probed), fds=[read_end])
        os.close(read_end)
        _replace(2, write_end)


def _provide_temporary_folder() -> None:
    folder = os.environ.setdefault("TMPDIR", "/tmp")
    try:
        if not os.path.isdir(folder):
            os.mkdir(folder, 0o700)
    except FileExistsError:
        pass  # Another task was quicker.
    except OSError:
        os.environ["TMPDIR"] = "/tmp"


def _replace(stream: int, fd: int) -> None:
    os.dup2(fd, stream)
    os.close(fd)


def main() -> None:
    install(is_probed=False)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        reason = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        print(f"distlab: cannot run {sys.argv[1]}: {reason}", file=sys.stderr)
        sys.exit(127)

"""A Slurm program whose work the lab does: it sends its words, prints the answer, and ends as it is told."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import marshal
import os
import select
import sys

from distlab.probe import channel
from distlab.probe.slurm import frames
from distlab.probe.slurm.unsupported import refuse
from distlab.protocol.pipes import ERROR_PIPE_MODE, OUTPUT_PIPE_MODE, pipe_mode
from distlab.protocol.probe_channel import MARSHAL_VERSION
from distlab.protocol.reports import SrunTunnel

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_LARGEST_INPUT = 16 << 20
_INPUT_PATIENCE_S = 1.0


def main() -> None:
    """The first argument is the program's name."""
    call(sys.argv[1], sys.argv[2:], _read_input() if sys.argv[1] == "srun" else None)


def call(program: str, words: list[str], given: bytes | None = None) -> None:
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    request = frames.Request(
        program=program,
        words=words,
        env=dict(os.environ),
        cwd=os.getcwd(),
        input=given,
        streams=[_destination(1), _destination(2)],
        is_merged=os.path.samestat(os.fstat(1), os.fstat(2)),
    )
    data = marshal.dumps(request.fields(), MARSHAL_VERSION)
    tunnel = channel.open_tunnel(SrunTunnel(size=len(data)))
    tunnel.sendall(data)
    for name in _FORWARDED if program == "srun" else ():
        _signal.signal(getattr(_signal, name), lambda number, _: tunnel.send(bytes([number])))
    for label, data in frames.receive(tunnel):
        if label == "exit":
            sys.exit(int(data))
        if label == "unsupported":
            refuse(os.fsdecode(data), is_vital=program in ("srun", "sbatch"))
        if label == "read":
            call(program, words, _read_script(os.fsdecode(data)))
        while data:
            data = data[os.write(int(label), data) :]
    sys.exit(f"{program}: error: the job has ended")


def _read_script(path: str) -> bytes:
    try:
        with open(path or 0, "rb") as file:
            return file.read(frames.MAX_SCRIPT_BYTES + 1)
    except OSError:
        sys.exit(f"sbatch: error: Unable to open file {path}")


def _destination(fd: int) -> str:
    """ "output" or "error" if a stream still leads where the job's own does, or "own" if it was redirected."""
    kinds = {OUTPUT_PIPE_MODE: "output", ERROR_PIPE_MODE: "error"}
    return kinds.get(pipe_mode(fd) or 0, "own")


def _read_input() -> bytes:
    """Every task gets a copy, as in `srun bash <<END`. A pipe that stays silent is not waited for."""
    data = bytearray()
    try:
        while select.select([0], [], [], _INPUT_PATIENCE_S)[0] and (more := os.read(0, 1 << 20)):
            data += more
            if len(data) > _LARGEST_INPUT:
                refuse(f"more than {_LARGEST_INPUT >> 20} MiB on srun's standard input", is_vital=True)
    except OSError:
        pass
    return bytes(data)

"""Runs a command in a fresh copy of the benchmark's jobs, and measures its time or its memory."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")


class CommandError(RuntimeError):
    def __init__(self, command, output):
        super().__init__(f"{command} failed:\n{output[-3000:]}")
        self.output = output


@dataclass
class Usage:
    seconds: float = 0
    own_mb: float = 0
    """The peak resident size of the command's own process."""
    agent_mb: float = 0
    total_mb: float = 0
    """The peak of the proportional set sizes, summed over the command and all that it started."""
    logs: dict = field(default_factory=dict)


def torchrun(ranks, job="tiny_ddp.py", memory=False):
    """Measures the baseline. Now and then torch aborts a rank as it exits, and such a run is made again."""
    for tries_left in (2, 1, 0):
        try:
            return measure(_torchrun_command(ranks, job), memory)
        except CommandError as error:
            if not tries_left or "terminate called without an active exception" not in error.output:
                raise


def _torchrun_command(ranks, job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("torchrun")
    return [
        "env",
        "GLOO_SOCKET_IFNAME=lo",
        program,
        f"--nproc-per-node={ranks}",
        f"--master-port={port}",
        job,
    ]


def distlab(runtime, nodes, ranks_per_node, *options, job=("tiny_ddp.py",)):
    shape = [f"--runtime={runtime}", f"--nodes={nodes}", f"--ranks-per-node={ranks_per_node}"]
    return [Path(sys.executable).with_name("distlab"), "run", *shape, *options, "--", "python", *job]


def measure(command, memory=False, project=None):
    """Looking at memory takes time, so a run that does is not also timed."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        project = project or shutil.copytree(JOBS, Path(scratch, "project"))
        if "--" in command:
            command = [*command[:2], f"--out={scratch}/run", *command[2:]]
        # Agents inherit this variable and no other, so it tells this run's processes from the rest.
        libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), scratch]))
        usage, began = Usage(), time.monotonic()
        process = subprocess.Popen(
            command, cwd=project, env=os.environ | {"LD_LIBRARY_PATH": libraries}, stdout=output, stderr=output
        )
        while memory and process.poll() is None:
            _sample(usage, process.pid, scratch.encode())
            time.sleep(0.05)
        # The files and ports of a run that is not watched are unknown, and so is its verdict.
        if process.wait() != (3 if "--no-watch" in command else 0):
            output.seek(0)
            raise CommandError(command, output.read())
        usage.seconds = time.monotonic() - began
        usage.logs = {log.name: _last_line(log) for log in Path(scratch).glob("run/logs/*")}
        return usage


def _last_line(path):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200))
        return file.read().decode().strip().rpartition("\n")[2]


def _megabytes(text, name):
    return next(int(line.split()[1]) for line in text.splitlines() if line.startswith(name)) / 1024


def _sample(usage, own_pid, mark):
    total = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, StopIteration):
            if mark not in (entry / "environ").read_bytes():
                continue
            status, command = (entry / "status").read_text(), (entry / "cmdline").read_text()
            if int(entry.name) == own_pid:
                usage.own_mb = max(usage.own_mb, _megabytes(status, "VmHWM"))
            elif "runtimes.docker.node" in command or "namespaces.keeper" in command:
                usage.agent_mb = max(usage.agent_mb, _megabytes(status, "VmHWM"))
            total += _megabytes((entry / "smaps_rollup").read_text(), "Pss:")
    usage.total_mb = max(usage.total_mb, total)

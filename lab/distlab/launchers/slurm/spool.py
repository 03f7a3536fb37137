"""What the lab's Slurm keeps in each node: its programs, and the files of its jobs."""

from __future__ import annotations

import posixpath
import shlex

from distlab.launchers.base import Layout, Start
from distlab.probe.slurm import task
from distlab.protocol.codes import Identity
from distlab.protocol.node_paths import RUN, kit_command
from distlab.protocol.requests import WriteText

PROBES = tuple(f"distlab.probe.slurm.{name}" for name in ("task", "pickled_code", "hydra_tasks", "lone_mpi"))
_FIRST_JOB_ID = 1001
_ANSWERED_BY_THE_LAB = ("sacct", "sbatch", "scancel", "squeue", "srun")
_UNSUPPORTED = ("salloc", "sbcast", "sinfo", "sstat")
# The job has the caller's Python environment already, so whatever would choose one does nothing.
_CONDA = """case "$1" in activate | deactivate | init | shell*) exit ;; esac
PATH=$(echo ":$PATH:" | sed "s|:${0%/*}:|:|g; s|^:||; s|:$||")
exec "${0##*/}" "$@"
"""
_ENVIRONMENT_MANAGERS = dict.fromkeys(("module", "ml", "activate"), ":")
_ENVIRONMENT_MANAGERS |= dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA)


def first_job_id(layout: Layout) -> int:
    return _FIRST_JOB_ID + list(layout.scenario.jobs).index(layout.name)


class Spool:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._folder = f"{RUN}/slurm/job{first_job_id(layout)}"
        self.programs = f"{self._folder}/bin"

    def install(self) -> None:
        layout = self._layout
        bodies = {name: self._running("unsupported", name) for name in _UNSUPPORTED}
        bodies |= {name: self._running("client", name) for name in _ANSWERED_BY_THE_LAB}
        bodies |= {"scontrol": self._running("scontrol")} | _ENVIRONMENT_MANAGERS
        for node in layout.ranks:
            if layout.history.run.gpus == "simulated":
                bodies["nvidia-smi"] = self._running("nvidia_smi", str(layout.gpus[node]))
            for name, body in bodies.items():
                self.write(node, f"bin/{name}", f"#!/bin/sh\n{body}\n")

    def _running(self, module: str, *arguments: str) -> str:
        return f'exec {shlex.join([*self.command(module), *arguments])} "$@"'

    def command(self, module: str) -> list[str]:
        return kit_command(self._layout.python, f"distlab.probe.slurm.{module}")

    def write(self, node: str, name: str, text: str) -> str:
        """Returns the file's path. A node serves requests in order, so it is there for whatever starts next."""
        self._layout.connection.tell(node, WriteText(path=f"{self._folder}/{name}", text=text))
        return f"{self._folder}/{name}"

    def start_of(self, node: str, argv: list[str], identity: Identity, env: dict[str, str]) -> Start:
        """A task, or a batch script. One that is to start warm sets itself up, through the probe."""
        is_warm = self._layout.is_warm and posixpath.basename(argv[0]).startswith(("python", "torchrun"))
        argv = argv if is_warm else [*self.command("task"), *argv]
        return Start(node, argv, identity, env | {task.PROGRAMS: self.programs}, may_be_warm=is_warm)

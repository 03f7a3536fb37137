"""Says so when a task uses MPI and expects srun to introduce its peers, which the lab's srun cannot do."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.patching import when_imported
from distlab.probe.slurm.unsupported import REFUSAL
from distlab.protocol.events import Remark


def install() -> None:
    when_imported("mpi4py.MPI", _remark)


def _remark(_: object) -> None:
    environ = os.environ
    is_first_of_several = environ.get("SLURM_PROCID") == "0" and environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    if is_first_of_several and environ.keys().isdisjoint(("OMPI_COMM_WORLD_RANK", "PMI_RANK")):
        message = f"{REFUSAL} MPI in srun's own tasks, so each is a world of one; use mpirun in the batch script"
        channel.emit(Remark(kind="launcher", message=message, code="slurm-unsupported"))

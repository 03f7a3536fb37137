"""Launches that failed for want of a launcher's program, of slots, or of something that the lab's ssh does not do."""

from __future__ import annotations

import re

from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.protocol.events import Remark

# The fixed words of the agent, of Python and of DeepSpeed.
_ABSENT = re.compile(
    r"^distlab: cannot run (mpirun|mpiexec|pdsh|deepspeed): command not found"
    r"|^\S+: Error while finding module specification for '(deepspeed|accelerate)\..*No module named"
    r"|^RuntimeError: launcher '(pdsh)' not installed"
)
_TOO_FEW_SLOTS = re.compile(r"number of available slots when deciding the number of processes")
_CURES = {
    "pdsh": "install your system's package pdsh, which --launcher deepspeed does not need",
    "deepspeed": "`pip install 'distlab[deepspeed]'`",
    "accelerate": "`pip install accelerate`",
}


def launch_gap(history: History, failure: FailedProcess) -> Reason | None:
    for remark in history.of(Remark):
        if remark.code == "ssh-unsupported" and any(remark.message in line for line in failure.last_errors):
            return Reason(remark.code, remark.message)
    if failure.actor.role == "launcher" and failure.says(_TOO_FEW_SLOTS):
        return Reason("other", "mpirun was asked for more ranks than the nodes have; raise --ranks-per-node or --nodes")
    absent = next(filter(None, map(_ABSENT.search, failure.last_errors)), None)
    if absent is None or failure.process.parent:
        return None
    program = next(filter(None, absent.groups()))
    cure = _CURES.get(program, "`pip install 'distlab[mpi]'`, or install an MPI of your own")
    return Reason("missing-library", f"the launch needs {program}, which the nodes lack; {cure}")

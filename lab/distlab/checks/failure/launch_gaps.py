"""Launches that failed for want of a launcher's program, of slots, or of what only the job's own cluster has."""

from __future__ import annotations

import re

from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.logins import failed_ssh_calls
from distlab.history.result import Reason
from distlab.protocol.events import LoggedIn, Remark

# The fixed words of the agent, of Python and of DeepSpeed.
_ABSENT = re.compile(
    r"^distlab: cannot run (mpirun|mpiexec|pdsh|deepspeed): command not found"
    r"|^\S+: Error while finding module specification for '(deepspeed|accelerate)\..*No module named"
    r"|^RuntimeError: launcher '(pdsh)' not installed"
)
_TOO_FEW_SLOTS = re.compile(r"number of available slots when deciding the number of processes")
_NO_SUCH_HOST = re.compile(r"ssh: Could not resolve hostname (?!node\d+:)([\w.-]+): ")
_NO_ENVIRONMENT = re.compile(r"(/conda\.sh|/bin/activate): No such file|\b(conda|mamba|module): (command )?not found")
_MPI_INTERFACES = re.compile(r"(?:btl|oob)_tcp_if_include[ =](\S+)")
_MPI_CANNOT_CONNECT = re.compile(r"MPI_ERR_(INTERN|UNREACH)|MPI_ERRORS_ARE_FATAL")
_RUNS_A_SCRIPT = re.compile(r"\w\.(py|sh)\b|\bpython[\d.]* (-u )?-m (?!pip\b)")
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
    if text := _of_its_own_cluster(history, failure):
        return Reason("not-simulated", text)
    absent = next(filter(None, map(_ABSENT.search, failure.last_errors)), None)
    if absent is None or failure.process.parent:
        return None
    program = next(filter(None, absent.groups()))
    cure = _CURES.get(program, "`pip install 'distlab[mpi]'`, or install an MPI of your own")
    return Reason("missing-library", f"the launch needs {program}, which the nodes lack; {cure}")


def _of_its_own_cluster(history: History, failure: FailedProcess) -> str | None:
    errors = "\n".join(failure.library_errors)
    if host := _NO_SUCH_HOST.search(errors):
        return f"the job calls ssh for {host[1]}, and the nodes are node0, node1 and so on; $HOSTFILE lists them"
    if history.of(LoggedIn) and failure.actor.role == "launcher" and _NO_ENVIRONMENT.search(errors):
        return "the launch activates an environment that the nodes lack; they have yours already, so leave that out"
    commands = " ".join(word for each in failure.process.lineage() for word in each.argv)
    if (named := _MPI_INTERFACES.search(commands)) and "eth0" not in named[1] and _MPI_CANNOT_CONNECT.search(errors):
        return f"mpirun was told to use the interface {named[1]}, and the nodes' is eth0"
    return None


def incomplete_launch(history: History, job: str) -> Reason | None:
    """A script that starts its ranks in the background, and takes no notice when that fails."""
    started, planned = len(history.rank_nodes(job)), sum(map(len, history.planned_ranks(job).values()))
    if started >= planned:
        return None
    # Other calls ask questions, to which a failure is an answer.
    if not (calls := [each for each in failed_ssh_calls(history, job) if _RUNS_A_SCRIPT.search(each[0])]):
        return None
    command, status = calls[-1]
    return Reason(
        "never-started",
        f"{started} of the {planned} ranks of {job} started, and `{command[:200]}` had exited with status {status}; "
        f"see logs/{job}.launcher.{next(iter(history.planned_ranks(job)))}.log",
    )

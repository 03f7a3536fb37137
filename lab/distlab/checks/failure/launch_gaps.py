"""Launches that failed for want of a launcher's program, of slots, or of what only the job's own cluster has."""

from __future__ import annotations

import itertools
import re

from distlab.base.paths import is_within
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.network import is_inside, is_to_blame
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.logins import failed_ssh_calls
from distlab.history.result import Reason
from distlab.protocol.events import Dialled, FileChanged, LoggedIn, LookupFailed, Remark

# The fixed words of the agent, of Python and of DeepSpeed.
_ABSENT = re.compile(
    r"^distlab: cannot run ((?:\S*/)?(?:mpirun|mpiexec|pdsh|deepspeed)): command not found"
    r"|^\S+: Error while finding module specification for '(deepspeed|accelerate)\..*No module named"
    r"|^RuntimeError: launcher '(pdsh)' not installed"
)
_TOO_FEW_SLOTS = re.compile(r"number of available slots when deciding the number of processes")
_NO_SUCH_HOST = re.compile(
    r"(?:ssh: Could not resolve hostname |but host=)(?!node\d+[: ])([\w.-]+)(?:: | was not reachable via ssh)"
)
_NO_FOLDER = re.compile(r"\bcd: (?:can't cd to )?(/[^/:]+/[^:]+?)(?:: No such file or directory)?$")
_NO_CONTAINERS = re.compile(r"\b(apptainer|singularity|enroot|shifter|podman|docker): (command )?not found")
_NO_INTERFACE = re.compile(r"Unable to find address for: (?!eth\d+\b)([A-Za-z]\S*)")
_NO_ENVIRONMENT = re.compile(
    r"(/conda\.sh|/bin/activate|/(modules|lmod)\.sh): No such file|\b(conda|mamba|module): (command )?not found"
)
_NO_SLURM = re.compile(r"\b(srun|sbatch|scontrol): (command )?not found")
_MPI_INTERFACES = re.compile(r"(?:btl|oob)_tcp_if_include[ =](\S+)")
_MPI_CANNOT_CONNECT = re.compile(r"MPI_ERR_(INTERN|UNREACH)|MPI_ERRORS_ARE_FATAL")
_TAKEN_FOR_THE_PROGRAM = re.compile(r"^\s*Executable: (\S+)$", re.MULTILINE)
_SSH_PORT = 22
_LOGS_IN = re.compile(r"\b(mpirun|mpiexec|prterun|prte|pdsh|deepspeed)\b|^(\S*/)?ssh ")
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
    if call := _NO_SLURM.search("".join(failure.last_errors[-1:])):
        cure = "pass --launcher sbatch for a batch script, or --launcher head for a program that submits one"
        return Reason("slurm-unsupported", f"the job calls {call[1]}, which this launcher does not give it; {cure}")
    if text := _of_its_own_cluster(history, failure):
        return Reason("not-simulated", text)
    absent = next(filter(None, map(_ABSENT.search, failure.last_errors)), None)
    if absent is None or failure.process.parent:
        return None
    program = next(filter(None, absent.groups()))
    cure = _CURES.get(program, "`pip install 'distlab[mpi]'`, or install an MPI of your own")
    cure = "leave out its folder, and the one on your PATH is used" if "/" in program else cure
    return Reason("missing-library", f"the launch needs {program}, which the nodes lack; {cure}")


def _of_its_own_cluster(history: History, failure: FailedProcess) -> str | None:
    errors = "\n".join(failure.library_errors)
    host = _NO_SUCH_HOST.search("\n".join([errors, *failure.last_errors]))
    if host and host[1] not in history.run.addresses.values():
        return f"the job calls ssh for {host[1]}, and the nodes are node0, node1 and so on; $HOSTFILE lists them"
    is_remote = history.of(LoggedIn) and failure.actor.role == "launcher"
    # A script without `set -e` goes on, and may fail later through its own fault.
    last_words = "".join(failure.last_errors[-1:])
    if _NO_ENVIRONMENT.search(errors if is_remote else last_words):
        return "the launch activates an environment that the nodes lack; they have yours already, so leave that out"
    if (folder := _NO_FOLDER.search(last_words)) and _is_foreign(history, folder[1]):
        return f"the launch goes to {folder[1]}, which the nodes lack; start from the project, or pass --shared for it"
    if program := _NO_CONTAINERS.search(last_words):
        return f"the launch runs {program[1]}, which the nodes lack; leave it out, and give them the image with --image"
    if interface := _NO_INTERFACE.search("\n".join(failure.last_errors)):
        return f"gloo was told to use the interface {interface[1]}, and the nodes' is eth0"
    if taken := _TAKEN_FOR_THE_PROGRAM.search(errors):
        for words in (each.argv for each in history.roster.processes.values()):
            for flag, value in itertools.pairwise(words):
                if value == taken[1] and flag in ("-bind-to", "-map-by", "-rank-by"):
                    return f"the launch is written for Open MPI 4, and the nodes have 5, which spells {flag} as -{flag}"
    commands = " ".join(word for each in failure.process.lineage() for word in each.argv)
    if (named := _MPI_INTERFACES.search(commands)) and "eth0" not in named[1] and _MPI_CANNOT_CONNECT.search(errors):
        return f"mpirun was told to use the interface {named[1]}, and the nodes' is eth0"
    return None


def _is_foreign(history: History, folder: str) -> bool:
    """A folder that the run made on one node and wanted on another is the job's to find."""
    is_known = any(is_within(folder, each) for each in (history.run.project, "/tmp", *history.run.shared))
    return not is_known and not any(is_within(each.path, folder) for each in history.of(FileChanged))


def own_host(failed: FailedJob) -> Reason | None:
    """A launcher looked for a host of the job's own cluster, as `mpirun` does with a host file that a script names."""
    history = failed.history
    if not failed.scenario.jobs[failed.job].traits.needs_lab:
        return None
    names = [(x, x.name) for x in history.of(LookupFailed) if re.fullmatch(r"(?!node\d+$)\w[\w.-]*", x.name)]
    logins = [(x, x.address) for x in history.of(Dialled) if x.port == _SSH_PORT and not is_inside(history, x.address)]
    tries: list[tuple[Dialled | LookupFailed, str]] = [*names, *logins]
    for event, host in tries:
        process = history.roster.processes[event.process]
        # What a script downloads is not one of its hosts.
        is_a_host = "." not in host or any(_LOGS_IN.search(" ".join(x.argv[:5])) for x in process.lineage())
        if history.actor(event).role == "launcher" and is_a_host and is_to_blame(failed, event):
            text = f"the launch names the host {host}, and the nodes are node0, node1 and so on"
            return Reason("not-simulated", f"{text}; $HOSTFILE lists them")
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

"""`scancel`, and what `scontrol` does with jobs."""

from __future__ import annotations

import signal

from distlab.launchers.slurm.call import Call
from distlab.launchers.slurm.flags import BadFlag, Flags, UnsupportedFlag
from distlab.launchers.slurm.job import BatchJob
from distlab.launchers.slurm.programs.fields import fields_of
from distlab.launchers.slurm.programs.options import matches, read_options
from distlab.launchers.slurm.queue import Queue
from distlab.probe.slurm.hostlist import expand

_SCANCEL_OPTIONS = "b:batch f:full Q:quiet v:verbose :me s:signal= n:name= u:user= t:state= p:partition="
_SHOWN_OF_A_JOB = """
    JobId:JobIDRaw ArrayJobId:ArrayJobID ArrayTaskId:ArrayTaskID JobName
    UserId:User
    JobState:State Reason Dependency
    Requeue Restarts ExitCode
    RunTime:Elapsed TimeLimit:Timelimit
    SubmitTime:Submit
    StartTime:Start EndTime
    Partition
    NodeList
    BatchHost
    NumNodes:NNodes NumCPUs:NCPUS NumTasks:NTasks
    Command
    WorkDir
    StdErr
    StdOut
"""


def scancel(queue: Queue, call: Call) -> None:
    options, names = read_options(call, _SCANCEL_OPTIONS)
    if not names and not options.keys() & {"me", "name", "user", "state", "partition"}:
        raise BadFlag("No job identification provided")
    number = _signal_number(options["signal"]) if "signal" in options else None
    targets: list[tuple[BatchJob, str]] = [] if names else [(job, "") for job in queue.jobs]
    for name, _, step in (each.partition(".") for each in _expanded(names)):
        if not (jobs := queue.named(name)) and "quiet" not in options:
            call.complain(f"error: Kill job error on job id {name}: Invalid job id specified")
        targets += [(job, step) for job in jobs]
    # It may be among those that end.
    call.exit(0)
    for job, step in targets:
        if matches(job, options) and not job.is_over:
            _signal(job, step, number, options)


def _signal(job: BatchJob, step_name: str, number: int | None, options: Flags) -> None:
    is_for_script = step_name == "batch" or "batch" in options
    steps = [each for each in job.steps if each.is_running and step_name in ("", str(each.number))]
    if number in (None, signal.SIGKILL) and step_name in ("", "batch"):
        job.stop("CANCELLED")
    elif number is None or number == signal.SIGKILL:
        for step in steps:
            job.cancel_step(step)
    else:
        if is_for_script or "full" in options:
            job.signal_script(number, with_children=not is_for_script)
        for step in [] if is_for_script else steps:
            step.send_signal(number)


def _signal_number(typed: str) -> int:
    try:
        return (
            signal.Signals(int(typed))
            if typed.isdecimal()
            else signal.Signals[f"SIG{typed.upper().removeprefix('SIG')}"]
        )
    except (KeyError, ValueError):
        raise BadFlag(f"Unknown job signal: {typed}") from None


def _expanded(words: list[str]) -> list[str]:
    """Ids come in lists, and an array's elements in ranges such as 1001_[0-3]."""
    try:
        ids = [each for word in words for each in expand(word)]
    except ValueError:
        raise BadFlag(f"Invalid job id {' '.join(words)}") from None
    if wrong := [each for each in ids if not each[0].isdecimal()]:
        raise BadFlag(f"Invalid job id {wrong[0]}")
    return ids


def scontrol(queue: Queue, call: Call) -> None:
    options, words = read_options(call, "o:oneliner d:details Q:quiet")
    entity, _, inline = words[1].partition("=") if len(words) > 1 else ("", "", "")
    if words[:1] == ["show"] and entity.lower() in ("job", "jobs", "jobid"):
        names = [inline] if inline else words[2:]
        for job in _jobs(queue, names) if names else queue.jobs:
            lines = _description(job)
            call.print(*([" ".join(lines)] if "oneliner" in options else ["\n   ".join(lines), ""]))
        call.exit(0)
    elif words[:1] == ["requeue"]:
        _requeue(_jobs(queue, [each.rpartition("=")[2] for each in words[1:]]), call)
    else:
        raise UnsupportedFlag(f"`{' '.join(['scontrol', *words[:2]])}`")


def _jobs(queue: Queue, names: list[str]) -> list[BatchJob]:
    found = [queue.named(name) for name in _expanded(names)]
    if not found or not all(found):
        raise BadFlag("Invalid job id specified")
    return [job for jobs in found for job in jobs]


def _description(job: BatchJob) -> list[str]:
    fields, lines = fields_of(job), []
    for line in _SHOWN_OF_A_JOB.strip().splitlines():
        entries = [each.partition(":") for each in line.split() if job.index is not None or "Array" not in each]
        lines.append(" ".join(f"{name}={fields[field or name]}" for name, _, field in entries))
    return lines


def _requeue(jobs: list[BatchJob], call: Call) -> None:
    for job in jobs:
        if not job.submission.may_requeue:
            raise BadFlag(f"Requested operation is presently disabled for job {job.label}")
        if job.submission.script is None:
            raise UnsupportedFlag("`scontrol requeue` of a job with no batch script, outside the grace of `preempt`")
    call.exit(0)
    for job in jobs:
        job.stop("PENDING")

"""What only batch scripts get wrong, and what the lab's Slurm refuses them."""

from __future__ import annotations

import math

from distlab.history.batch_scripts import batch_launch, is_chore, is_script, launch_of, was_stopped
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Note, Reason
from distlab.history.roster import Process
from distlab.protocol.events import BatchLaunch, LabTrouble, Remark


def slurm_gap(history: History, failure: FailedProcess) -> Reason | None:
    """What the lab's Slurm refused, if a process failed of that. A script may have hidden the message."""
    vital = [each.reason for each in history.of(LabTrouble) if each.code == "slurm-unsupported"]
    refusals = [*vital, *(each.message for each in history.of(Remark) if each.code == "slurm-unsupported")]
    printed = [refusal for refusal in refusals if any(refusal in line for line in failure.errors[-6:])]
    refusal = next(iter([*(vital if is_script(failure.process) else []), *printed]), None)
    return Reason("slurm-unsupported", refusal) if refusal else None


def stuck_on_slurm_gap(history: History, first: FailedProcess | None) -> Reason | None:
    """A job in which nothing failed may be waiting for the step or the job that the lab refused to start."""
    refusals = (each.reason for each in history.of(LabTrouble) if each.code == "slurm-unsupported")
    return next((Reason("slurm-unsupported", each) for each in refusals if first is None), None)


def abandoned_steps(history: History, job: str) -> list[Note]:
    """Steps whose ranks were still at work when their script ended."""
    ending, principals, steps = history.ending(job), history.roster.since_restart(job), set()
    if ending is None or ending.how != "finished":
        return []
    script_ends = {_batch_job(history, each): each.ended for each in principals if is_script(each) and each.exit}
    for task in principals:
        is_late = task.ended > script_ends.get(_batch_job(history, task), math.inf) and launch_of(history, task) > 0
        if is_late and not is_script(task) and not was_stopped(history, task) and not is_chore(history, task):
            launch = batch_launch(history, task)
            steps.add(launch.step if launch else launch_of(history, task) - 1)
    return [
        Note(
            kind="launcher",
            message=f"the batch script ended while step {step} still ran, so Slurm killed it; end with `wait`",
            job=job,
        )
        for step in sorted(each for each in steps if each is not None)
    ]


def _batch_job(history: History, process: Process) -> str | None:
    launch = batch_launch(history, process)
    return launch.batch_job if launch else None


def name_the_batch_job(history: History, failure: FailedProcess) -> list[str]:
    """Evidence that says which of several Slurm jobs a failure was in."""
    name = _batch_job(history, failure.process)
    is_one_of_several = any(x.batch_job != name or (x.caller and x.step is None) for x in history.of(BatchLaunch))
    return [f"it was in Slurm's job {name}"] if name and is_one_of_several else []

"""What only batch scripts get wrong, and what the lab's Slurm refuses them."""

from __future__ import annotations

from distlab.history.batch_scripts import is_chore, is_script, launch_of
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Note, Reason
from distlab.protocol.events import LabTrouble, Remark


def slurm_gap(history: History, failure: FailedProcess) -> Reason | None:
    """What the lab's Slurm refused, if a process failed of that. A script may have hidden the message."""
    vital = [each.reason for each in history.of(LabTrouble) if each.code == "slurm-unsupported"]
    refusals = [*vital, *(each.message for each in history.of(Remark) if each.code == "slurm-unsupported")]
    printed = [refusal for refusal in refusals if any(refusal in line for line in failure.errors[-6:])]
    refusal = next(iter([*(vital if is_script(failure.process) else []), *printed]), None)
    return Reason("slurm-unsupported", refusal) if refusal else None


def abandoned_steps(history: History, job: str) -> list[Note]:
    """Steps whose ranks were still at work when their script ended."""
    principals = history.roster.since_restart(job)
    ended = min((each.ended for each in principals if is_script(each) and each.exit), default=None)
    ending = history.ending(job)
    if ended is None or ending is None or ending.how != "finished":
        return []
    late = [each for each in principals if each.ended > ended and not is_chore(history, each)]
    return [
        Note(
            kind="launcher",
            message=f"the batch script ended while step {launch - 1} still ran, so Slurm killed it; end with `wait`",
            job=job,
        )
        for launch in sorted({launch_of(history, each) for each in late} - {0})
    ]

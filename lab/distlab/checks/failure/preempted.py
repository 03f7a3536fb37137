"""What a preemption adds to the account of a job, and of the failure of its next attempt."""

from __future__ import annotations

from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import at
from distlab.history.history import History
from distlab.history.result import Finding, Reason
from distlab.protocol.events import Bound, FileRead, Preempted, SaveHeld

_SAVE_WHOLE = (
    "save under a temporary name and rename the file into place, so that a kill leaves the earlier checkpoint whole; "
    "of a checkpoint in several files, load only one that was marked complete"
)


def preemptions(history: History, job: str) -> list[Preempted]:
    return [each for each in history.of(Preempted) if each.job == job]


def describe_save(history: History, save: SaveHeld) -> str:
    """As in "rank 0 had written 10 of 20 bytes of last.pt"."""
    rank, path = history.actor(save).rank, history.shorten(save.path)
    who = history.actor(save) if rank is None else f"rank {rank}"
    if save.written < save.size:
        file = path if save.origin is None else f"the temporary file for {path}"
        return f"{who} had written {save.written:,} of {save.size:,} bytes of {file}"
    if save.part == 1:
        return f"{who} had just saved {path}"
    if save.origin is not None:
        return f"{who} was about to rename {path} into place"
    return f"{who} had just made {path}" if save.part else f"{who} was about to write {path}"


def add_preemption(failed: FailedJob, finding: Finding) -> None:
    history = failed.history
    if not (earlier := preemptions(history, failed.job)):
        return
    last, processes = earlier[-1], history.roster.processes
    saves = [each for each in history.of(SaveHeld) if processes[each.process].preemption is last]
    when = f" when {describe_save(history, saves[0])}{at(history.source(saves[0].stack))}" if saves else ""
    finding.evidence.append(f"this is the attempt after the job was preempted with SIG{last.signal}{when}")
    torn = {each.origin or each.path for each in saves if each.written < each.size}
    torn |= {path for paths in last.unfinished.values() for path in paths}
    reads = (each for each in history.of(FileRead) if each.time > last.time and each.found and each.how != "test")
    if finding.kind == "rank-failed" and any(each.path in torn for each in reads):
        finding.fix = _SAVE_WHOLE


def restarted_too_soon(failed: FailedJob, finding: Finding) -> Reason | None:
    """A scheduler takes minutes to start a job again, and by then the kernel has forgotten its connections."""
    history = failed.history
    if finding.kind != "port-in-use" or not (earlier := preemptions(history, failed.job)):
        return None
    binds = [each for each in history.of(Bound) if each.time > earlier[-1].time and each.port == finding.port]
    if not binds or binds[0].holder != "TIME_WAIT":
        return None
    text = (
        f"the lab started {failed.job} again at once, when closed connections still held port {finding.port}; "
        f"set SO_REUSEADDR before binding it{at(finding.source)}"
    )
    return Reason("other", text)

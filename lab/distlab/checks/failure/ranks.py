"""Failures that come from a rank ending."""

from __future__ import annotations

import posixpath
import re

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.stuck import describe_waits, rank_snapshots
from distlab.checks.naming_ranks import ranks_of
from distlab.history.batch_scripts import is_script
from distlab.history.error_messages import NOT_ONLY_WEIGHTS
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import Caught, FaultFired, Raised

_SIGKILL = 9
_CANNOT_WRITE = re.compile(r"Read-only file system|Permission denied|No such file or directory")
_REFUSES_LOCAL_RANK = re.compile(r"error: unrecognized arguments: (.* )?--local-rank=\d")


def left_early(failed: FailedJob) -> Finding | None:
    history, first = failed.history, failed.first
    is_needed = failed.ending.how == "stalled" or (first is not None and first.cause == "lost-peer")
    if not is_needed or (first and first.cause in ("own", "fault")) or _kills(failed):
        return None
    launch = (
        first.actor.launch
        if first
        else max((history.roster.actor(e.process).launch for e in failed.snapshots), default=0)
    )
    attempt = history.roster.last_attempt(failed.job, launch)
    ranks = [each for each in history.ranks_of(failed.job, attempt) if history.roster.actor(each.id).launch == launch]
    # One that the launcher stopped while Python was shutting down had left just as surely.
    leavers = [
        each
        for each in ranks
        if each.exit and not each.raised and (each.exit.status == 0 or (each.is_finishing and each.exit.signalled_by))
    ]
    troubled = {each.actor for each in failed.failures if each.cause == "lost-peer"}
    troubled |= {history.actor(each) for each in failed.snapshots if each.call}
    actors = [actor for each in leavers if (actor := history.roster.actor(each.id)) not in troubled]
    if not actors:
        return None
    who = name_ranks(ranks_of(actors)) if len(ranks_of(actors)) > 1 else actors[0]
    needing = name_ranks(ranks_of(troubled)) if ranks_of(troubled) else "the others"
    evidence = describe_waits(history, rank_snapshots(failed))
    fix = "make every rank take the same number of steps, and agree on when to stop with a collective"
    has_caught = any(each.how == "exit" and history.actor(each) in actors for each in history.of(Caught))
    if has_caught or (first and isinstance(first.raised, Caught)):
        fix = "let a rank that fails exit with a status that is not 0, and do not catch the errors of collectives"
    evidence += [
        f"the last line of {history.roster.actor(each.id)}: {each.exit.last_output[-1][:200]}"
        for each in leavers
        if each.exit and each.exit.last_output and history.roster.actor(each.id) in actors
    ][:2]
    return failed.finding(
        "left-early",
        f"{who} exited with 0 while {needing} still needed {'them' if len(ranks_of(actors)) > 1 else 'it'}",
        actors,
        evidence=evidence,
        fix=fix,
    )


def _kills(failed: FailedJob) -> list[FaultFired]:
    processes = failed.history.roster.processes
    kills = (each for each in failed.history.of(FaultFired) if each.kind in ("kill", "restart"))
    current = {each.id for each in processes.values() if each.job == failed.job and not each.preemption}
    return [each for each in kills if not current.isdisjoint(each.processes)]


def rank_failed(failed: FailedJob) -> Finding | None:
    history, first = failed.history, failed.first
    kills = _kills(failed)
    if kills and not (first and first.cause == "own" and first.actor.role != "launcher"):
        victims = [history.roster.actor(each) for each in kills[-1].processes]
        victims = [each for each in victims if each.job == failed.job]
        message = f"the job did not survive the fault `{kills[-1].kind}` on {kills[-1].target}"
        fix = "let the launcher restart it (torchrun's max-restarts), and resume from a checkpoint on a shared disk"
        return failed.finding("rank-failed", message, victims, fix=fix, time=kills[-1].time)
    if first is None:
        return None
    evidence = _traceback(history, first.exception) if first.exception else first.errors[-10:]
    if first.is_behind_a_shell:
        evidence.append("its shell did not pass the failure on, so a real cluster would report success")
    details = {"source": failed.source_of(first), "evidence": evidence, "fix": _fix(failed, first)}
    return failed.finding("rank-failed", f"{first.actor} {first.describe()}", [first.actor], time=first.time, **details)


def _traceback(history: History, raised: Raised) -> list[str]:
    frames = [frame for frame in raised.stack if history.is_user_code(frame[0])][-4:]
    lines = [f"{history.shorten(file)}:{line} in {function}" for file, line, function in frames]
    message = [line for line in raised.message.splitlines() if line.strip()][1:4]
    return [
        *(lines if len(lines) > 1 else []),
        *message,
        *(f"after {cause[:200]}" for cause in raised.causes[:2]),
    ]


def _fix(failed: FailedJob, failure: FailedProcess) -> str:
    run = failed.history.run
    path = failure.exception.filename if failure.exception else None
    if path and path.startswith("/") and failure.says(_CANNOT_WRITE):
        if not any(is_within(path, disk) for disk in (*run.private, *run.shared)):
            top = posixpath.join("/", *path.split("/")[1 : 3 if path.startswith(("/mnt/", "/home/")) else 2])
            return f"nodes have no writable {top}; pass --private {top} for a local disk, or --shared {top}"
    if failure.says(_REFUSES_LOCAL_RANK):
        return "since torch 2.0, torch.distributed.launch passes --local-rank; accept that spelling, or use torchrun"
    if failure.says(NOT_ONLY_WEIGHTS):
        return (
            "since torch 2.6, torch.load takes only tensors and plain Python values; save only those, "
            "or pass weights_only=False for a file that you trust"
        )
    if failure.process.exit and failure.process.exit.status == 127 and not is_script(failure.process):
        return "check the command: it is what one rank runs, such as `python train.py`"
    if (exit_ := failure.process.exit) and exit_.status == -_SIGKILL and not exit_.signalled_by:
        return "no process of the job sent that signal, so this machine may have run out of memory; try fewer ranks"
    actor = failure.actor
    if is_script(failure.process) and not failure.raised:
        return f"see what the batch script printed, in logs/{actor.job}.launcher.{actor.node}.log"
    log = f"rank{actor.rank}" if actor.rank is not None else f"{actor.role}.{actor.node}"
    has_victims = any(each.actor != actor and each.actor.role != "launcher" for each in failed.failures)
    fix = f"start from this error{', since the others follow from it' * has_victims}"
    if failure.is_behind_a_shell:
        fix += ", and let the shell fail with its program, as `set -eo pipefail` does"
    elif failure.raised and failure.raised.thread:
        fix += ", and pass a thread's exception on to the main thread, as a future's `result()` does"
    return f"{fix}; its output is in logs/{actor.job}.{log}.log"

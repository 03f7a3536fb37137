"""Failures that come from a rank ending, or from ranks waiting for each other."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import at, minority_ranks, ranks_of
from distlab.history.batch_scripts import is_script
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Actor
from distlab.protocol.events import FaultFired, Raised, Snapshot

_SIGKILL = 9
_CANNOT_WRITE = re.compile(r"Read-only file system|Permission denied|No such file or directory")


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
    return failed.finding(
        "left-early",
        f"{who} exited with 0 while {needing} still needed {'them' if len(ranks_of(actors)) > 1 else 'it'}",
        actors,
        evidence=_describe_waits(history, _rank_snapshots(failed)),
        fix="make every rank take the same number of steps, and agree on when to stop with a collective",
    )


def _kills(failed: FailedJob) -> list[FaultFired]:
    processes = failed.history.roster.processes
    kills = (each for each in failed.history.of(FaultFired) if each.kind in ("kill", "restart"))
    return [each for each in kills if any(processes[victim].job == failed.job for victim in each.processes)]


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
    stack = first.raised.stack if first.raised else []
    evidence = _traceback(history, first.raised) if first.raised else first.errors[-10:]
    details = {
        "source": history.source(stack),
        "evidence": evidence,
        "fix": _fix(history, first),
        "time": first.time,
    }
    return failed.finding("rank-failed", f"{first.actor} {first.describe(history)}", [first.actor], **details)


def _traceback(history: History, raised: Raised) -> list[str]:
    frames = [frame for frame in raised.stack if history.is_user_code(frame[0])][-4:]
    lines = [f"{history.shorten(file)}:{line} in {function}" for file, line, function in frames]
    message = [line for line in raised.message.splitlines() if line.strip()][1:4]
    return [
        *(lines if len(lines) > 1 else []),
        *message,
        *(f"after {cause[:200]}" for cause in raised.causes[:2]),
    ]


def _fix(history: History, failure: FailedProcess) -> str:
    path = failure.raised.filename if failure.raised else None
    run = history.run
    if path and path.startswith("/") and failure.says(_CANNOT_WRITE):
        if not any(is_within(path, disk) for disk in (*run.private, *run.shared)):
            top = posixpath.join("/", *path.split("/")[1 : 3 if path.startswith(("/mnt/", "/home/")) else 2])
            return f"nodes have no writable {top}; pass --private {top} for a local disk, or --shared {top}"
    if failure.process.exit and failure.process.exit.status == 127 and not is_script(failure.process):
        return "check the command: it is what one rank runs, such as `python train.py`"
    if (exit_ := failure.process.exit) and exit_.status == -_SIGKILL and not exit_.signalled_by:
        return "no process of the job sent that signal, so this machine may have run out of memory; try fewer ranks"
    actor = failure.actor
    if is_script(failure.process) and not failure.raised:
        return f"see what the batch script printed, in logs/{actor.job}.launcher.{actor.node}.log"
    log = f"rank{actor.rank}" if actor.rank is not None else f"{actor.role}.{actor.node}"
    return f"start from this error, since the others follow from it; its output is in logs/{actor.job}.{log}.log"


def _rank_snapshots(failed: FailedJob) -> list[Snapshot]:
    """One for each rank: that of the process which waits in a call, or else of its newest one."""
    history = failed.history
    chosen: dict[Actor, Snapshot] = {}

    def merit(snapshot: Snapshot) -> tuple[bool, bool, float]:
        process = history.roster.processes[snapshot.process]
        return snapshot.call is not None, bool(process.joining or process.role == "rank"), process.started

    for snapshot in sorted(failed.snapshots, key=merit):
        chosen[history.actor(snapshot)] = snapshot
    ranks = [snapshot for actor, snapshot in chosen.items() if actor.role == "rank"]
    waiting = [each for each in ranks if each.call]
    if failed.ending.how == "stalled":
        return waiting or [snapshot for snapshot in chosen.values() if snapshot.call]
    return ranks or list(chosen.values())


def _by_place(history: History, snapshots: list[Snapshot]) -> dict[tuple[str | None, str | None], list[Snapshot]]:
    places: dict[tuple[str | None, str | None], list[Snapshot]] = defaultdict(list)
    for snapshot in sorted(snapshots, key=lambda each: history.actor(each).rank or 0):
        places[snapshot.call, history.source(snapshot.stack)].append(snapshot)
    return dict(sorted(places.items(), key=lambda item: len(item[1])))


def _describe_waits(history: History, snapshots: list[Snapshot]) -> list[str]:
    lines = []
    for (call, source), group in _by_place(history, snapshots).items():
        actors = [history.actor(each) for each in group]
        who = name_ranks(ranks_of(actors)) if ranks_of(actors) else " and ".join(map(str, actors[:4]))
        is_one = len(group) == 1
        doing = f"wait{'s' * is_one} in {call}" if call else f"{'is' if is_one else 'are'} running"
        lines.append(f"{who} {doing}{at(source) if actors[0].role != 'launcher' else ''}")
    return lines


def _handled_exceptions(history: History, snapshots: list[Snapshot]) -> list[str]:
    return [
        f"{history.actor(each)} is handling {each.handling[:300]}, raised{at(history.source(each.handling_stack))}"
        for each in snapshots
        if each.handling
    ][:4]


def hang(failed: FailedJob) -> Finding | None:
    if failed.ending.how != "stalled":
        return None
    history, snapshots = failed.history, _rank_snapshots(failed)
    places = _by_place(history, snapshots)
    handling = [each for each in snapshots if each.handling]
    odd = minority_ranks({place: ranks_of(map(history.actor, group)) for place, group in places.items()})
    culprits = [each for each in snapshots if history.actor(each).rank in odd] or snapshots
    message = "; ".join(_describe_waits(history, snapshots)[:6]) or "every rank waits, and no data moves"
    fix = "make every rank reach the same collectives in the same order; look for a branch that only some take"
    if 0 < len(handling) < len(snapshots):
        message += f". {_handled_exceptions(history, handling)[0]}"
        fix = "keep collectives out of error handlers: print the error and exit with a status that is not 0"
    elif all(each.call and ("rendezvous" in each.call or "init_process_group" in each.call) for each in snapshots):
        fix = "check that the world size is the number of ranks that start, and that each has its own number"
    return failed.finding(
        "hang",
        message,
        [history.actor(each) for each in culprits],
        source=history.source(culprits[0].stack) if culprits else None,
        evidence=_handled_exceptions(history, handling)[1:],
        fix=fix,
    )


def timeout(failed: FailedJob) -> Finding:
    history, snapshots = failed.history, _rank_snapshots(failed)
    live = [each for each in history.roster.principals(failed.job) if each.ended >= failed.ending.time]
    actors = [history.roster.actor(each.id) for each in live]
    actors = [each for each in actors if each.role == "rank"] or actors
    who = name_ranks(ranks_of(actors)) if ranks_of(actors) else "the launcher"
    waits = _describe_waits(history, snapshots)
    is_server = failed.scenario.jobs[failed.job].background
    state = "had not become ready" if is_server else "still ran"
    stacks = [
        f"{history.actor(group[0])}: "
        + " > ".join(f"{history.shorten(file)}:{line} {function}" for file, line, function in _shown(history, group[0]))
        for group in list(_by_place(history, snapshots).values())[:8]
    ]
    return failed.finding(
        "timeout",
        f"after {failed.scenario.timeout:g} s {who} {state}{''.join(f'; {line}' for line in waits[:4])}",
        actors,
        source=history.source(next(iter(_by_place(history, snapshots).values()))[0].stack) if snapshots else None,
        evidence=stacks + _handled_exceptions(history, snapshots),
        fix="if the job is only long, stop it early with --until, or raise --timeout",
    )


def _shown(history: History, snapshot: Snapshot) -> list[list[str]]:
    own = [frame for frame in snapshot.stack if history.is_user_code(frame[0])][-4:]
    inner = [frame for frame in snapshot.stack if "/.distlab/" not in frame[0]][-1:]
    return own + [[posixpath.basename(file), line, name] for file, line, name in inner if [file, line, name] not in own]

"""`hang` and `timeout`: the job did not end by itself."""

from __future__ import annotations

import posixpath
from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import at, minority_ranks, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Actor
from distlab.protocol.events import FaultFired, FaultHealed, Snapshot

SAME_COLLECTIVES = "make every rank reach the same collectives in the same order; look for a branch that only some take"


def rank_snapshots(failed: FailedJob) -> list[Snapshot]:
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


def describe_waits(history: History, snapshots: list[Snapshot]) -> list[str]:
    lines = []
    for (call, source), group in _by_place(history, snapshots).items():
        actors = [history.actor(each) for each in group]
        who = name_ranks(ranks_of(actors)) if ranks_of(actors) else " and ".join(map(str, actors[:4]))
        is_one = len(group) == 1
        call = call if is_one or call is None else call.replace("its GPU's", "their GPUs'")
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
    history, snapshots = failed.history, rank_snapshots(failed)
    places = _by_place(history, snapshots)
    handling = [each for each in snapshots if each.handling]
    odd = minority_ranks({place: ranks_of(map(history.actor, group)) for place, group in places.items()})
    if len(places) == 1 and failed.divergence:
        odd = failed.divergence.odd_ranks or odd
    culprits = [each for each in snapshots if history.actor(each).rank in odd] or snapshots
    # The snapshots come in any order, and the finding's line is to be the same each time.
    culprits = sorted(culprits, key=lambda each: (not each.handling, history.actor(each).rank or 0))
    message = "; ".join(describe_waits(history, snapshots)[:6]) or "every rank waits, and no data moves"
    fix = SAME_COLLECTIVES
    healed = {each.index for each in history.of(FaultHealed)}
    lasting = [
        each for each in history.of(FaultFired) if each.kind in ("partition", "pause") and each.index not in healed
    ]
    if lasting:
        fix = f"give the group a timeout and let the launcher restart the job, so that it outlives a {lasting[0].kind}"
    elif 0 < len(handling) < len(snapshots):
        message += f". {_handled_exceptions(history, handling)[0]}"
        fix = "keep collectives out of error handlers: print the error and exit with a status that is not 0"
    elif all(each.call and ("rendezvous" in each.call or "init_process_group" in each.call) for each in snapshots):
        fix = "check that the world size is the number of ranks that start, and that each has its own number"
    elif all(each.call == "a store's wait" for each in snapshots):
        fix = "check that some rank sets the key, under the same name, before it waits itself"
    return failed.finding(
        "hang",
        message,
        [history.actor(each) for each in culprits],
        source=history.source(culprits[0].stack) if culprits else None,
        evidence=_handled_exceptions(history, handling)[1:],
        fix=fix,
    )


def timeout(failed: FailedJob) -> Finding:
    history, snapshots = failed.history, rank_snapshots(failed)
    live = [each for each in history.roster.principals(failed.job) if each.ended >= failed.ending.time]
    actors = [history.roster.actor(each.id) for each in live]
    actors = [each for each in actors if each.role == "rank"] or actors
    who = name_ranks(ranks_of(actors)) if ranks_of(actors) else "the launcher"
    waits = describe_waits(history, snapshots)
    is_server = failed.scenario.jobs[failed.job].background
    state = "had not become ready" if is_server else "still ran"
    stacks = [
        f"{history.actor(group[0])}: "
        + " > ".join(f"{history.shorten(file)}:{line} {function}" for file, line, function in _shown(history, group[0]))
        for group in list(_by_place(history, snapshots).values())[:8]
    ]
    fix = "if the job is only long, stop it early with --until or --until-step, or raise --timeout"
    if is_server:
        fix = "check that `ready` names a port that it opens or a line that it prints, or raise --timeout"
    elif snapshots and all(each.call for each in snapshots):
        fix = f"if the ranks wait for each other, {SAME_COLLECTIVES}; {fix}"
    return failed.finding(
        "timeout",
        f"after {failed.scenario.timeout:g} s {who} {state}{''.join(f'; {line}' for line in waits[:4])}",
        actors,
        source=history.source(next(iter(_by_place(history, snapshots).values()))[0].stack) if snapshots else None,
        evidence=stacks + _handled_exceptions(history, snapshots),
        fix=fix,
    )


def _shown(history: History, snapshot: Snapshot) -> list[list[str]]:
    own = [frame for frame in snapshot.stack if history.is_user_code(frame[0])][-4:]
    inner = [frame for frame in snapshot.stack if "/.distlab/" not in frame[0]][-1:]
    return own + [[posixpath.basename(file), line, name] for file, line, name in inner if [file, line, name] not in own]

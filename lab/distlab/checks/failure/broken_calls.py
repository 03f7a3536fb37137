"""A collective aborted or timed out. The rank that says so is seldom the one that caused it."""

from __future__ import annotations

import signal
from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.divergence import first_divergence
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.stuck import SAME_COLLECTIVES, describe_waits, rank_snapshots
from distlab.checks.naming_ranks import at, minority_ranks, ranks_of
from distlab.history.error_messages import GLOO_REFUSES, TIMED_OUT
from distlab.history.failed_processes import FailedProcess
from distlab.history.hidden_failures import failed_calls
from distlab.history.result import Finding
from distlab.protocol.events import FaultFired, Joining

# A rank that was waiting too learns of a closed connection within this time.
_CASCADE_S = 0.5
_SAME_TENSORS = (
    "pass tensors of one shape and type on every rank, by padding them or with all_gather_object; "
    "or look for a branch by which some ranks skip a collective"
)


def mismatched_call(failed: FailedJob) -> Finding | None:
    """gloo aborts whichever rank is sent more than it expects, and NCCL's watchdog one that has waited in vain."""
    history, first, divergence = failed.history, failed.first, failed.divergence
    if first is None or divergence is None or not divergence.odd_ranks:
        return None
    has_aborted = first.raised is None and first.process.exit and first.process.exit.status == -signal.SIGABRT
    if not has_aborted and not first.says(GLOO_REFUSES):
        return None
    odd = divergence.odd_ranks
    culprits, source = [failed.ranks[rank] for rank in odd if rank in failed.ranks], divergence.odd_call.stack
    is_a_tie = len(odd) == sum(map(len, divergence.sides.values()))
    what = "made different collectives" if is_a_tie else "made another collective than the rest"
    backend = "NCCL" if any("ProcessGroupNCCL" in line for line in first.errors) else "gloo"
    return failed.finding(
        "rank-failed",
        f"{name_ranks(odd)} {what}{at(history.source(source))}, and {backend} aborted",
        culprits,
        source=history.source(source),
        time=first.time,
        evidence=[divergence.describe(history)],
        fix=SAME_COLLECTIVES if len(divergence.operations) > 1 else _SAME_TENSORS,
    )


def timed_out_call(failed: FailedJob) -> Finding | None:
    """The group's own timeout passed before the lab's `hang_after`, or while a rank was still at work."""
    history, first = failed.history, failed.first
    waiters = [each for each in failed.suspects if each.cause == "lost-peer" and each.says(TIMED_OUT)]
    if first is None or not waiters or any(each.kind != "preempt" for each in history.of(FaultFired)):
        return None
    waiter, calls = waiters[0], failed_calls(history, failed.job)
    when = next((each.time for each in calls if each.process == waiter.process.id), waiter.time)
    waiting = ranks_of(history.actor(each) for each in calls if each.time - each.waited_s < when <= each.time + 1)
    waiting = sorted({*waiting, *ranks_of(each.actor for each in waiters)})
    divergence = first_divergence(history, failed.job, until=when)
    is_this_call = divergence is not None and any(waiter.actor.rank in side for side in divergence.sides.values())
    absent = divergence.absent if divergence and is_this_call else _still_at_work(failed, when)
    absent = [rank for rank in absent if rank not in waiting]
    gone = [history.roster.actor(each.id) for each in history.ranks_of(failed.job) if each.ended < when]
    if any(failed.ranks.get(rank) in gone for rank in absent):
        return None
    evidence = [divergence.describe(history)] if divergence else []
    if not absent:
        return _deadlock(failed, waiters, divergence.odd_ranks if divergence else [], evidence)
    culprits = [failed.ranks[rank] for rank in absent if rank in failed.ranks]
    # NCCL's watchdog aborts the waiter, which so raises nothing.
    source = history.source(waiter.stack or (divergence.odd_call.stack if divergence and is_this_call else []))
    there = [each for each in rank_snapshots(failed) if history.actor(each) in culprits]
    who = culprits[0] if len(culprits) == 1 else name_ranks(absent)
    return failed.finding(
        "rank-failed",
        f"{who} kept {name_ranks(waiting)} waiting{at(source)} until the group's own timeout passed",
        culprits,
        source=source,
        time=when,
        evidence=[*describe_waits(history, there), *evidence],
        fix="if it is only slow, wait for it in a group with a longer timeout, or do that work before the job; "
        f"else {SAME_COLLECTIVES}",
    )


def _still_at_work(failed: FailedJob, when: float) -> list[int]:
    """For a wait that the flight recorder leaves out: the ranks that were in no call at the end, or came late."""
    history = failed.history
    running = {history.actor(each) for each in rank_snapshots(failed) if each.call is None}
    running |= {each.actor for each in failed.suspects if each.time > when + _CASCADE_S}
    joined = {history.actor(each) for each in history.of(Joining) if each.time < when}
    return [rank for rank, actor in failed.ranks.items() if actor in running or (joined and actor not in joined)]


def _deadlock(failed: FailedJob, waiters: list[FailedProcess], odd: list[int], evidence: list[str]) -> Finding | None:
    """Every rank came, each to its own call."""
    places: dict[str | None, list[int]] = defaultdict(list)
    for each in failed.suspects:
        places[failed.history.source(each.stack)] += ranks_of([each.actor])
    if len(places) < 2 and not odd:
        return None
    odd = odd or minority_ranks(places)
    ordered = sorted(places.items(), key=lambda item: set(item[1]).isdisjoint(odd))
    waits = "; ".join(f"{name_ranks(ranks)} waited{at(source)}" for source, ranks in ordered[:6])
    return failed.finding(
        "hang",
        f"{waits}, until the group's own timeout passed",
        [failed.ranks[rank] for rank in odd if rank in failed.ranks],
        source=ordered[0][0],
        time=waiters[0].time,
        evidence=evidence,
        fix=SAME_COLLECTIVES,
    )

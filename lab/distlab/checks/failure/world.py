"""`world-mismatch`: the group that the ranks form is not the job's."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.pods import rank_of_a_pod
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.batch_scripts import launch_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Process
from distlab.protocol.events import JobStarted, Joined, Joining
from distlab.scenario.model.scenario import Scenario

RUN_ONCE_PER_NODE = "the command starts its own ranks, so pass --launcher per-node, which runs it once on each node"


def world_mismatch(scenario: Scenario, history: History, job: str) -> Finding | None:
    roster = history.roster
    joins = [event for event in history.of(Joining) if roster.processes[event.process].job == job]
    # Each of Ray's training runs has a group of its own, and several can be alive at once.
    joins = [each for each in joins if not any(p.role == "worker" for p in roster.processes[each.process].lineage())]
    joins = [each for each in joins if not _is_an_aside(history, each)]
    claims: dict[tuple[int, int, int], dict[str, Joining]] = defaultdict(dict)
    for join in joins:
        actor = history.actor(join)
        claims[actor.launch, actor.attempt, join.rank][join.process] = join
    twins = [
        join for same in claims.values() for join in same.values() if _has_twin(history, join, list(same.values()))
    ]
    wrong = [join for join in joins if _expected_size(scenario, history, join) not in (None, join.world)]
    if not twins and not wrong:
        return None
    first = (twins or wrong)[0]
    actors, source = [history.actor(each) for each in twins + wrong], history.source(first.stack)
    problems = []
    if twins:
        same = nodes_of(history.actor(each) for each in twins if each.rank == first.rank)
        count = sum(each.rank == first.rank for each in twins)
        problems.append(f"{count} processes, on {' and '.join(same[:4])}, joined as rank {first.rank}")
    if wrong:
        size = _expected_size(scenario, history, wrong[0])
        who = name_ranks(ranks_of(map(history.actor, wrong)))
        problems.append(f"{who} asked for a group of {wrong[0].world} where the job has {size} ranks")
    return Finding(
        kind="world-mismatch",
        message=f"{', and '.join(problems)}{at(source)}",
        job=job,
        ranks=ranks_of(actors),
        nodes=nodes_of(actors),
        source=source,
        time=first.time,
        fix=rank_of_a_pod(scenario, history, twins)
        or launched_twice(history, roster.processes[first.process])
        or "take the global rank and the world size from the launcher, and count every node's ranks",
    )


def launched_twice(history: History, process: Process) -> str | None:
    """The fix, if several ranks of a node each started what was meant to start all the ranks of that node."""
    starters = [each for each in process.lineage() if each.identity]
    tasks = [each for each in history.roster.principals(process.job) if each.node == process.node]
    tasks = [each for each in tasks if each.preemption is process.preemption]
    if launch := launch_of(history, process):
        launchers = [each for each in tasks if each.role == "launcher" and launch_of(history, each) == launch]
        return "start one launcher on each node, as with srun --ntasks-per-node=1" if len(launchers) > 1 else None
    roots = [each for each in tasks if each.identity and not any(x.identity for x in each.lineage()[1:])]
    is_nested = sum(each.role == "launcher" for each in starters) + (len(roots) > 1) > 1
    has_spawned = any(
        sum(each.parent is rank and bool(each.joining) for each in tasks) > 1
        for rank in starters
        if rank.role == "rank" and rank is not process
    )
    return RUN_ONCE_PER_NODE if is_nested or has_spawned else None


def _is_an_aside(history: History, join: Joining) -> bool:
    """A group of one for some work alone, such as a final test, beside the group that all the ranks did form."""
    return join.world == 1 and any(
        other.world > 1
        and history.actor(other).job == history.actor(join).job
        and (other.process == join.process or (other.node == join.node and other.time < join.time))
        for other in history.of(Joined)
    )


def _has_twin(history: History, join: Joining, same_rank: list[Joining]) -> bool:
    processes = history.roster.processes
    own = processes[join.process]
    # On different nodes they are twins however the timing fell.
    return any(
        other is not join
        and (other.node != join.node or (other.time < own.ended and join.time < processes[other.process].ended))
        for other in same_rank
    )


def _expected_size(scenario: Scenario, history: History, join: Joining) -> int | None:
    process = history.roster.processes[join.process]
    job = scenario.jobs[process.job]
    given = next((each.identity.world for each in process.lineage() if each.identity and each.identity.world), None)
    start = process.after_preemption or next((x for x in history.of(JobStarted) if x.job == process.job), None)
    planned = sum(map(len, start.ranks.values())) if start else 0
    if job.traits.world_size == "from-launcher":
        return given
    is_elastic = given is not None and bool(scenario.faults)
    return None if job.traits.world_size == "any" or job.independent or is_elastic else planned

"""`world-mismatch`: the group that the ranks form is not the job's."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import Joining
from distlab.scenario.model.scenario import Scenario


def world_mismatch(scenario: Scenario, history: History, job: str) -> Finding | None:
    roster = history.roster
    joins = [event for event in history.of(Joining) if roster.processes[event.process].job == job]
    # Each of Ray's training runs has a group of its own, and several can be alive at once.
    joins = [each for each in joins if not any(p.role == "worker" for p in roster.processes[each.process].lineage())]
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
        fix="take the global rank and the world size from the launcher, and count every node's ranks",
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
    planned = sum(map(len, history.planned_ranks(process.job).values()))
    if job.traits.world_size == "from-launcher":
        return given
    is_elastic = given is not None and bool(scenario.faults)
    return None if job.traits.world_size == "any" or job.independent or is_elastic else planned

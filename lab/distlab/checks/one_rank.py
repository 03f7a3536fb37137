"""A check's run of a job on one rank, and what to say if the job insists on more."""

from __future__ import annotations

from distlab.checks.naming_ranks import at
from distlab.history.runs import Run
from distlab.protocol.events import Joining
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import ONE_RANK_ONLY, on_one_rank, with_job


def only_on_one_rank(scenario: Scenario, job: str) -> Scenario:
    """The lab ends this run as soon as the job asks for a larger group, which it could only wait for."""
    single = on_one_rank(scenario, job)
    # A server may be the group's other member.
    has_servers = any(each.background for each in single.jobs.values())
    return single if has_servers else with_job(single, job, env={ONE_RANK_ONLY: "1"})


def why_not_one_rank(run: Run, job: str) -> str | None:
    """The cause and its fix, if the job asked for a larger group in a run of one rank."""
    history = run.history
    if any(each.background for each in run.scenario.jobs.values()):
        return None
    join = next((each for each in history.of(Joining) if each.world > 1 and history.actor(each).job == job), None)
    if join is None:
        return None
    return (
        f"started as one process, the job still asked for a group of {join.world}{at(history.source(join.stack))}; "
        "where its command gives the numbers of nodes and of ranks on each, write '$NNODES' and '$NPROC_PER_NODE', "
        "or have the script read those variables"
    )

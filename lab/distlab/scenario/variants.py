"""Other forms of a scenario, for checks that compare runs and for the hunt. Each function returns a new scenario."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from distlab.base.errors import ScenarioError
from distlab.scenario.model.declarations import option_name
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Job, Scenario

ONE_RANK_ONLY = "DISTLAB_ONE_RANK_ONLY"
"""Among a job's variables, it has the lab end the job once it asks for a group of several."""


def alone(scenario: Scenario) -> Scenario:
    """One run, judged on its own: no matrix, audit or `expect`. Its launchers no longer follow `warm`."""
    jobs = {name: job.model_copy(update={"launcher": job.launcher}) for name, job in scenario.jobs.items()}
    return scenario.model_copy(update={"matrix": {}, "audit": None, "expect": None, "jobs": jobs})


def with_cluster(scenario: Scenario, **changes: Any) -> Scenario:
    return scenario.model_copy(update={"cluster": scenario.cluster.model_copy(update=changes)})


def undisturbed(scenario: Scenario) -> Scenario:
    """The scenario with no condition and no fault."""
    return with_cluster(alone(scenario), conditions=[]).model_copy(update={"faults": []})


def only_for(scenario: Scenario, **checks: Any) -> Scenario:
    """The scenario as an experiment: with no fault, and with these checks' settings in the place of all others."""
    off = {name: False for name, check in installed_checks().by_name.items() if check.is_default and check.has_key}
    return alone(scenario).model_copy(update={"checks": off | checks, "faults": [], "accept": []})


def has_open_disks(scenario: Scenario) -> bool:
    """Whether it leaves an audit to find out if the nodes may share a disk."""
    cluster = scenario.cluster
    is_told = cluster.shared or cluster.shares_the_project or (scenario.audit and not scenario.audit.disks)
    return cluster.nodes > 1 and not (is_told or cluster.pods)


def with_job(
    scenario: Scenario,
    job: str | None = None,
    *,
    command: str | list[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> Scenario:
    """The scenario with another command or more variables for a job, by default the main one."""
    name = job or scenario.main_job
    old = _job(scenario, name)
    try:
        given = Job.model_validate({"command": command or old.command, "env": dict(env or {})})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ScenarioError(f"with_job: {problem['loc'][0]}: {problem['msg']}") from None
    changes: dict[str, Any] = {"command": given.command, "env": old.env | given.env}
    if command and old.traits.task_launcher:
        # A batch script fixes its own shape, so the command stands for one of its tasks.
        changes |= {"launcher": old.traits.task_launcher, "options": {}}
    return scenario.model_copy(update={"jobs": scenario.jobs | {name: old.model_copy(update=changes)}})


def _job(scenario: Scenario, name: str) -> Job:
    if name not in scenario.jobs:
        raise ScenarioError(f"there is no job named {name!r}; the jobs are {', '.join(scenario.jobs)}")
    return scenario.jobs[name]


def lead_job(scenario: Scenario) -> str | None:
    """The job whose shape is the cluster's: the first in the foreground that names no nodes."""
    return next((name for name, job in scenario.jobs.items() if not job.background and job.nodes is None), None)


def reshaped(scenario: Scenario, ranks_per_node: Sequence[int]) -> Scenario:
    """The scenario on one node for each count. The lead job gets these counts, and others only shrink."""
    counts = ranks_per_node if isinstance(ranks_per_node, Sequence) else ()
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts):
        raise ScenarioError(f"reshaped: expected a count above 0 for each node, such as [2, 1], not {ranks_per_node!r}")
    lead = lead_job(scenario)
    jobs = {name: _reshape(scenario, name, ranks_per_node, name == lead) for name in scenario.jobs}
    return _fitted(alone(with_cluster(scenario, nodes=len(ranks_per_node)).model_copy(update={"jobs": jobs})))


def on_one_rank(scenario: Scenario, job: str | None = None) -> Scenario:
    """A job as one undisturbed process, with only the jobs that it needs. By default it is the main job."""
    names = _jobs_needed(scenario, job or scenario.main_job)
    single = reshaped(undisturbed(scenario), [1])
    jobs = {
        name: each.model_copy(update={"independent": True, "until": _among(each.until, names)})
        for name, each in single.jobs.items()
        if name in names
    }
    accept = [entry for entry in scenario.accept if entry.job in (None, *names)]
    single = single.model_copy(update={"jobs": jobs, "until": _among(single.until, names), "accept": accept})
    gpus = scenario.cluster.gpus
    return _fitted(with_cluster(single, gpus=min(gpus, 1) if isinstance(gpus, int) else gpus))


def _reshape(scenario: Scenario, name: str, shape: Sequence[int], is_lead: bool) -> Job:
    job, own = scenario.jobs[name], scenario.ranks_by_node(name)
    room = {f"node{index}": count for index, count in enumerate(shape)}
    # Only a run of one rank moves a job off its nodes: elsewhere that would invent clashes between jobs.
    nodes = ["node0"] if job.nodes and sum(shape) == 1 else job.nodes
    if is_lead:
        counts = list(shape)
    else:
        counts = [min(own.get(node, min(own.values())), room.get(node, 1)) for node in nodes or room]

    def still_holds(option: str, value: object) -> bool:
        if option_name(option) in job.traits.place_options:
            return len(shape) > 1 and set(re.findall(r"\bnode\d+\b", str(value))) <= room.keys()
        return option_name(option) not in job.traits.shape_options

    options = {option: value for option, value in job.options.items() if still_holds(option, value)}
    ranks_per_node = counts[0] if len(set(counts)) == 1 else counts
    return job.model_copy(update={"nodes": nodes, "ranks_per_node": ranks_per_node, "options": options})


def _fitted(scenario: Scenario) -> Scenario:
    """Lets any rank set off an `until` whose own rank is gone, and has each check fit its settings."""

    def fit(until: Trigger | None, job: str | None) -> Trigger | None:
        if until is None or until.rank is None or scenario.has_rank(until.job or job, until.rank):
            return until
        return until.model_copy(update={"rank": None})

    checks = dict(scenario.checks)
    for name, check in installed_checks().by_name.items():
        if not isinstance(checks.get(name, False), bool):
            checks[name] = check.fit_settings(checks[name], scenario)
    checks = {name: choice for name, choice in checks.items() if choice is not None}
    jobs = {name: job.model_copy(update={"until": fit(job.until, name)}) for name, job in scenario.jobs.items()}
    return scenario.model_copy(update={"checks": checks, "jobs": jobs, "until": fit(scenario.until, None)})


def _among(trigger: Trigger | None, jobs: set[str]) -> Trigger | None:
    return trigger if trigger and trigger.job in (None, *jobs) else None


def _jobs_needed(scenario: Scenario, wanted: str) -> set[str]:
    """A job, the jobs that it waits for, and their servers. A server needs all its clients."""
    if _job(scenario, wanted).background:
        return set(scenario.jobs)
    needed: set[str] = set()
    waiting = [wanted, *(name for name, job in scenario.jobs.items() if job.background)]
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            job = scenario.jobs[name]
            until = job.until or scenario.until
            waiting += filter(None, (job.after, until.job if until else None))
    return needed

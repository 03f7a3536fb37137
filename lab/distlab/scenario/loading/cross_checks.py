"""Checks that the parts of one matrix cell fit together: whatever one of them names exists."""

from __future__ import annotations

from collections.abc import Iterable

from distlab.scenario.model import limits
from distlab.scenario.model.conditions import DualStack, Ipv6Only
from distlab.scenario.model.faults import Fault, Trigger
from distlab.scenario.model.problems import Keys, Problem, unknown
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Scenario


def cross_check(scenario: Scenario) -> None:
    if all(job.background for job in scenario.jobs.values()):
        raise Problem("every job is in the background, so nothing would end the run", "jobs")
    if (pods := scenario.cluster.pods) and not any(job.traits.runs_pods for job in scenario.jobs.values()):
        raise Problem(
            f"a {pods.kind} starts its own pods, and takes no launcher", "jobs", scenario.main_job, "launcher"
        )
    names = _Names(scenario)
    for name, job in scenario.jobs.items():
        _check_shape(scenario, name, names)
        if job.traits.runs_pods and scenario.cluster.pods is None:
            raise Problem(f"{job.launcher} needs a Kubernetes manifest as the scenario", "jobs", name, "launcher")
        try:
            if job.traits.check_job:
                job.traits.check_job(job)
        except Problem as problem:
            raise Problem(problem.message, "jobs", name, *problem.keys) from None
        names.job(job.after, ("jobs", name, "after"))
    for name, job in scenario.jobs.items():
        _check_order(scenario, name)
        names.trigger(job.until, ("jobs", name, "until"), name)
    names.trigger(scenario.until, ("until",))
    for index, condition in enumerate(scenario.cluster.conditions):
        keys = ("cluster", "conditions", index, condition.name)
        names.part(condition, keys)
        names.nodes(getattr(condition, "nodes", None) or [], (*keys, "nodes"))
        if isinstance(condition, DualStack) and scenario.cluster.conditions_of(Ipv6Only):
            raise Problem("cannot go with ipv6-only, under which no node has IPv4", *keys)
    for index, fault in enumerate(scenario.faults):
        _check_fault(fault, ("faults", index), names)
    for check in installed_checks().by_name.values():
        settings = check.settings_in(scenario)
        for inner, part in () if settings is None else check.parts_with_names(settings):
            names.part(part, ("checks", check.name, *inner))
    for index, accepted in enumerate(scenario.accept):
        names.part(accepted, ("accept", index))


class _Names:
    """The nodes, jobs and ranks that a scenario has."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._nodes = set(scenario.cluster.node_names)

    def job(self, name: str | None, keys: Keys) -> None:
        if name is not None and name not in self._scenario.jobs:
            raise Problem(unknown("job", name, self._scenario.jobs), *keys)

    def node(self, name: str | None, keys: Keys) -> None:
        if name is not None and name not in self._nodes:
            last = len(self._nodes) - 1
            known = f"node0 to node{last}" if last else "only node0"
            raise Problem(f"there is no node {name!r}; the cluster has {known}", *keys)

    def nodes(self, names: Iterable[str], keys: Keys) -> None:
        for index, name in enumerate(names):
            self.node(name, (*keys, index))

    def node_count(self, count: int, keys: Keys) -> None:
        if count > len(self._nodes):
            cure = "raise `cluster.nodes`, and name the nodes on which the job starts in its own `nodes`"
            raise Problem(f"the cluster has only {len(self._nodes)}; {cure}", *keys)

    def part(self, part: object, keys: Keys, default_job: str | None = None) -> None:
        """Checks whichever of `job`, `node` and `rank` the part has."""
        job, rank = getattr(part, "job", None), getattr(part, "rank", None)
        self.job(job, (*keys, "job"))
        self.node(getattr(part, "node", None), (*keys, "node"))
        job = job or default_job or self._scenario.main_job
        if isinstance(rank, int) and not self._scenario.has_rank(job, rank):
            last = sum(self._scenario.ranks_by_node(job).values()) - 1
            known = f"ranks 0 to {last}" if last else "only rank 0"
            raise Problem(f"there is no rank {rank}; the job {job!r} has {known}", *keys, "rank")

    def trigger(self, trigger: Trigger | None, keys: Keys, default_job: str | None = None) -> None:
        if trigger is not None:
            self.part(trigger, keys, default_job)


def _check_shape(scenario: Scenario, name: str, names: _Names) -> None:
    job = scenario.jobs[name]
    names.nodes(job.nodes or [], ("jobs", name, "nodes"))
    nodes = len(job.nodes) if job.nodes else scenario.cluster.nodes
    counts, keys = job.ranks_per_node, ("jobs", name, "ranks_per_node")
    if isinstance(counts, list) and len(counts) != nodes:
        raise Problem(f"needs one count for each of the job's {nodes} nodes, but has {len(counts)}", *keys)
    ranks = sum(counts) if isinstance(counts, list) else counts * nodes
    if ranks > limits.RANKS:
        raise Problem(f"makes {ranks} ranks, past the limit of {limits.RANKS} in a job", *keys)


def _check_order(scenario: Scenario, name: str) -> None:
    chain = [name]
    while (after := scenario.jobs[chain[-1]].after) is not None:
        if after in chain:
            circle = " after ".join([*chain[chain.index(after) :], after])
            raise Problem(f"jobs wait in a circle: {circle}", "jobs", after, "after")
        chain.append(after)


def _check_fault(fault: Fault, keys: Keys, names: _Names) -> None:
    target = getattr(fault, fault.kind.replace("-", "_"))
    names.part(target, (*keys, fault.kind))
    if fault.preempt and fault.preempt.nodes:
        names.node_count(fault.preempt.nodes, (*keys, "preempt", "nodes"))
    for index, group in enumerate(fault.partition or []):
        names.nodes(group, (*keys, "partition", index))
    names.trigger(fault.when, (*keys, "when"), getattr(target, "job", None))

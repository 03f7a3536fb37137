"""The trials that a scenario allows, and the scenario that each of them stands for."""

from __future__ import annotations

from distlab.hunt.trial import ONE_RANK, Ingredient, Shape, Trial, holds
from distlab.scenario.loading.cross_checks import cross_check
from distlab.scenario.model.conditions import Condition
from distlab.scenario.model.faults import Fault, Trigger
from distlab.scenario.model.metrics import MetricCheck
from distlab.scenario.model.problems import Problem
from distlab.scenario.model.scenario import Job, Scenario

_SHAPE_OPTIONS = ("nnodes", "nproc-per-node", "node-rank")


class Space:
    """A trial's shape is that of the lead job. Other jobs shrink with it and never grow."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario.model_copy(update={"expect": None, "matrix": {}})
        jobs = scenario.jobs
        self.has_batch_script = any(job.launcher == "sbatch" for job in jobs.values())
        free = [name for name, job in jobs.items() if not job.background and job.nodes is None]
        self.lead = free[0] if free and not self.has_batch_script else None
        counts = [scenario.ranks_by_node(name) for name in ([self.lead] if self.lead else jobs)]
        shape = tuple(max(each.get(node, 1) for each in counts) for node in scenario.cluster.node_names)
        ingredients: list[Ingredient] = [*scenario.cluster.conditions, *scenario.faults]
        self.given = Trial(shape, tuple(ingredients))

    def why_not(self, trial: Trial) -> str | None:
        """Why a trial cannot be run, if it cannot."""
        if trial.shape != self.given.shape:
            if self.has_batch_script:
                return "the batch script fixes the shape"
            if self.lead is None and not holds(self.given.shape, trial.shape):
                return "every job names its own nodes"
        try:
            cross_check(self.scenario_for(trial))
        except Problem as problem:
            return problem.message
        return None

    def allows(self, trial: Trial) -> bool:
        return self.why_not(trial) is None

    def scenario_for(self, trial: Trial) -> Scenario:
        scenario = self.scenario
        conditions = [each for each in trial.ingredients if isinstance(each, Condition)]
        cluster = scenario.cluster.model_copy(update={"nodes": len(trial.shape), "conditions": conditions})
        faults = [each for each in trial.ingredients if isinstance(each, Fault)]
        # The launcher is spelled out, or a warm run would take another.
        jobs = {name: job.model_copy(update={"launcher": job.launcher}) for name, job in scenario.jobs.items()}
        changes: dict[str, object] = {"cluster": cluster, "faults": faults, "jobs": jobs}
        if trial.shape == self.given.shape:
            return scenario.model_copy(update=changes)
        changes["jobs"] = {name: self._reshape(name, job, trial.shape) for name, job in jobs.items()}
        return _without_absent_ranks(scenario.model_copy(update=changes))

    def _reshape(self, name: str, job: Job, shape: Shape) -> Job:
        room = {f"node{index}": count for index, count in enumerate(shape)}
        own = self.scenario.ranks_by_node(name)
        # Only the one-rank run moves a job off its nodes: elsewhere that would invent clashes between jobs.
        nodes = ["node0"] if job.nodes and shape == ONE_RANK else job.nodes
        if name == self.lead:
            counts = list(shape)
        else:
            counts = [min(own.get(node, min(own.values())), room.get(node, 1)) for node in nodes or room]
        options = job.options
        if job.launcher == "torchrun":
            options = {
                key: each for key, each in options.items() if key.lstrip("-").replace("_", "-") not in _SHAPE_OPTIONS
            }
        ranks_per_node = counts[0] if len(set(counts)) == 1 else counts
        return job.model_copy(update={"nodes": nodes, "ranks_per_node": ranks_per_node, "options": options})


def _without_absent_ranks(scenario: Scenario) -> Scenario:
    """Drops the metric checks that read a rank which this shape lacks, and lets any rank set off `until`."""

    def has_rank(job: str | None, rank: object) -> bool:
        name = job or scenario.main_job
        is_open_ended = scenario.jobs[name].launcher == "ray"
        return not isinstance(rank, int) or is_open_ended or rank < sum(scenario.ranks_by_node(name).values())

    def fit(until: Trigger | None, job: str | None) -> Trigger | None:
        return (
            until
            if until is None or has_rank(until.job or job, until.rank)
            else until.model_copy(update={"rank": None})
        )

    def can_be_read(check: MetricCheck) -> bool:
        return all(has_rank(source.job, source.rank) for source in check.sources())

    checks = scenario.checks.model_copy(update={"metrics": list(filter(can_be_read, scenario.checks.metrics))})
    jobs = {name: job.model_copy(update={"until": fit(job.until, name)}) for name, job in scenario.jobs.items()}
    return scenario.model_copy(update={"checks": checks, "jobs": jobs, "until": fit(scenario.until, None)})

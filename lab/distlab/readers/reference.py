"""The single-process runs that `equals: single_process` compares with."""

from __future__ import annotations

from distlab.checks.metrics.single_process import next_run
from distlab.checks.metrics.values import job_of
from distlab.history.history import History
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.metrics import Equals, MetricCheck, SingleProcess
from distlab.scenario.model.scenario import Checks, Job, Scenario

_SHAPE_OPTIONS = ("nnodes", "nproc-per-node", "node-rank", "nodes", "ntasks", "ntasks-per-node")
# They may name a node that the reference does not have.
_PLACE_OPTIONS = ("rdzv-endpoint", "master-addr", "local-addr")


def reference_runs(scenario: Scenario, history: History) -> dict[str, Scenario]:
    """The runs that are still needed, given the Readings so far, by the name to gather them under."""
    needed: dict[str, list[MetricCheck]] = {}
    for check in scenario.checks.metrics:
        if check.equals.single_process and (name := next_run(scenario, history, check)):
            needed.setdefault(name, []).append(check)
    if scenario.cluster.gpus == "auto" and history.run.gpus == "none":
        # One rank may find the GPU that was too little for all, and would round differently on it.
        scenario = scenario.model_copy(update={"cluster": scenario.cluster.model_copy(update={"gpus": "none"})})
    return {name: _single_process(scenario, checks) for name, checks in needed.items()}


def _single_process(scenario: Scenario, checks: list[MetricCheck]) -> Scenario:
    publisher = job_of(scenario, checks[0].published)
    names = _jobs_needed(scenario, publisher)
    jobs = {name: _on_one_rank(job, names) for name, job in scenario.jobs.items() if name in names}
    jobs[publisher] = _adjust(jobs[publisher], checks[0].equals.single_process or SingleProcess())
    gpus = scenario.cluster.gpus
    cluster = {"nodes": 1, "conditions": [], "gpus": min(gpus, 1) if isinstance(gpus, int) else gpus}
    # These only say what to read. On one rank, `every_rank` asks for nothing more.
    reads = [
        MetricCheck(
            published=check.published.model_copy(update={"rank": None, "job": publisher}),
            equals=Equals(every_rank=True),
        )
        for check in checks
    ]
    return scenario.model_copy(
        update={
            "cluster": scenario.cluster.model_copy(update=cluster),
            "jobs": jobs,
            "checks": Checks(metrics=reads),
            "until": _for_one_rank(scenario.until, names),
            "faults": [],
            "accept": [],
            "matrix": {},
            "expect": None,
        }
    )


def _jobs_needed(scenario: Scenario, publisher: str) -> set[str]:
    """The publisher, the jobs that it waits for, and their servers. A server needs all its clients."""
    if scenario.jobs[publisher].background:
        return set(scenario.jobs)
    needed: set[str] = set()
    waiting = [publisher, *(name for name, job in scenario.jobs.items() if job.background)]
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            job = scenario.jobs[name]
            until = job.until or scenario.until
            waiting += filter(None, (job.after, until.job if until else None))
    return needed


def _on_one_rank(job: Job, names: set[str]) -> Job:
    dropped = _SHAPE_OPTIONS + _PLACE_OPTIONS
    options = {name: value for name, value in job.options.items() if name.lstrip("-").replace("_", "-") not in dropped}
    shape = {"nodes": None, "ranks_per_node": 1, "independent": True}
    return job.model_copy(update={**shape, "options": options, "until": _for_one_rank(job.until, names)})


def _for_one_rank(trigger: Trigger | None, names: set[str]) -> Trigger | None:
    if trigger is None or (trigger.job and trigger.job not in names):
        return None
    return trigger.model_copy(update={"rank": None})


def _adjust(job: Job, changes: SingleProcess) -> Job:
    update = {"command": changes.command or job.command, "env": {**job.env, **changes.env}}
    if changes.command and job.launcher == "sbatch":
        # A batch script fixes its own shape, so the command stands for one of its tasks.
        return job.model_copy(update={**update, "launcher": "slurm", "options": {}})
    return job.model_copy(update=update)

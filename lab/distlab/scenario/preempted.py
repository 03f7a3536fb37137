"""A job as it is once the fault `preempt` has started it again."""

from __future__ import annotations

from typing import Any

from distlab.scenario.model.declarations import option_name
from distlab.scenario.model.faults import Fault, Preempt
from distlab.scenario.model.scenario import Scenario


def preemptions_of(scenario: Scenario, job: str) -> list[Fault]:
    """In the order in which they happen."""
    return [each for each in scenario.faults if each.preempt and (each.preempt.job or scenario.main_job) == job]


def each_start(scenario: Scenario, job: str) -> list[Scenario]:
    """The scenario as the job first starts, and as it starts after each of its preemptions."""
    starts = [scenario]
    for preempt in filter(None, (each.preempt for each in preemptions_of(scenario, job))):
        starts.append(after_preemption(starts[-1], job, preempt))
    return starts


def after_preemption(scenario: Scenario, name: str, preempt: Preempt) -> Scenario:
    """A node that the job gains gets as many ranks as its last one had."""
    job, counts = scenario.jobs[name], scenario.ranks_by_node(name)
    changes: dict[str, Any] = {"command": preempt.command or job.command}
    if preempt.nodes not in (None, len(counts)):
        nodes = [*counts, *(each for each in scenario.cluster.node_names if each not in counts)][: preempt.nodes]
        last = list(counts.values())[-1]
        shape = job.traits.shape_options
        changes |= {
            "nodes": nodes,
            "ranks_per_node": [counts.get(node, last) for node in nodes],
            "options": {option: value for option, value in job.options.items() if option_name(option) not in shape},
        }
    return scenario.model_copy(update={"jobs": scenario.jobs | {name: job.model_copy(update=changes)}})

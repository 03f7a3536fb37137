"""The GPUs that a check's experiment gets."""

from __future__ import annotations

from distlab.history.runs import Run
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import with_cluster

WITH_ALL_GPUS = "-with-all-gpus"
"""Ends the name of a run of one rank that sees as many simulated GPUs as a node of the main run."""


def may_want_more_gpus(main: Run, job: str) -> bool:
    """Scripts refuse to start with one GPU, and others start a rank for each. So one rank is tried both ways."""
    return main.history.run.gpus == "simulated" and _most_on_a_node(main, job) > 1


def with_gpus_for(name: str, scenario: Scenario, main: Run, job: str) -> Scenario:
    if name.endswith(WITH_ALL_GPUS):
        return with_cluster(
            scenario, simulated_gpus=max(_most_on_a_node(main, job), scenario.cluster.simulated_gpus or 1)
        )
    if scenario.cluster.gpus == "auto" and main.history.run.gpus == "none":
        return with_cluster(scenario, gpus="none")  # One rank may find the GPU that was too little for all.
    return scenario


def _most_on_a_node(main: Run, job: str) -> int:
    return max(main.scenario.ranks_by_node(job).values())

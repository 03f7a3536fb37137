"""The trials that a scenario allows, and the scenario that each of them stands for."""

from __future__ import annotations

from distlab.scenario.loading.cross_checks import cross_check
from distlab.scenario.model.conditions import Condition
from distlab.scenario.model.faults import Fault
from distlab.scenario.model.problems import Problem
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import alone, lead_job, reshaped, with_cluster
from distlab.trials.trial import Ingredient, Trial, holds, shape_of


class Space:
    """A trial's shape is that of the lead job. Other jobs shrink with it and never grow."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = alone(scenario)
        jobs = scenario.jobs
        self.has_fixed_shape = any(job.traits.fixes_shape for job in jobs.values())
        self.lead = None if self.has_fixed_shape else lead_job(scenario)
        ingredients: list[Ingredient] = [*scenario.cluster.conditions, *scenario.faults]
        self.given = Trial(shape_of(scenario, self.lead), tuple(ingredients))

    def why_not(self, trial: Trial) -> str | None:
        """Why a trial cannot be run, if it cannot."""
        if trial.shape != self.given.shape:
            if self.has_fixed_shape:
                is_batch = any(job.traits.task_launcher for job in self.scenario.jobs.values())
                script = "batch script" if is_batch else "script"
                return f"the {'manifest' if self.scenario.cluster.pods else script} fixes the shape"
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
        scenario = self.scenario if trial.shape == self.given.shape else reshaped(self.scenario, trial.shape)
        conditions = [each for each in trial.ingredients if isinstance(each, Condition)]
        faults = [each for each in trial.ingredients if isinstance(each, Fault)]
        return with_cluster(scenario, conditions=conditions).model_copy(update={"faults": faults})

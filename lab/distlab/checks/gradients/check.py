"""`gradients`: gives one process the same weights and the samples of all ranks, and compares the step."""

from __future__ import annotations

from distlab.checks.base import Check, Outcome
from distlab.checks.gradients import gradients_probe
from distlab.checks.gradients.settings import GRADIENT_MISMATCH, Gradients
from distlab.history.observations import Probe
from distlab.history.runs import Runs
from distlab.probe.gradients.handed_over import receive
from distlab.scenario.model.scenario import Scenario


class GradientsCheck(Check):
    name = "gradients"
    description = "Checks that the step on several ranks is the step of one process on the same samples."
    Settings = Gradients
    kinds = (GRADIENT_MISMATCH,)
    is_audited = True

    def observe(self, settings: Gradients) -> list[Probe]:
        probe = Probe(gradients_probe, experiment=settings.experiment and settings.experiment.model_dump())
        # A function's settings reach the nodes in a file, and a module's in a variable, which is too small for these.
        return [probe, Probe(receive_draws, draws=settings.draws)] if settings.draws else [probe]

    def variants(self, settings: Gradients, runs: Runs) -> dict[str, Scenario]:
        from distlab.checks.gradients import concluding

        return concluding.runs_wanted(settings, runs)

    def judge(self, settings: Gradients, runs: Runs) -> Outcome:
        from distlab.checks.gradients import concluding

        return concluding.outcome_of(settings, runs)


def receive_draws(draws: list[str]) -> None:
    receive(draws)

"""`evaluation`: with the same weights, a published result is the same on one rank as on several."""

from __future__ import annotations

from typing import Any

from distlab.checks.base import Check, Outcome
from distlab.checks.evaluation import results_probe
from distlab.checks.evaluation.settings import EvaluationSettings
from distlab.checks.metrics.check import MetricsCheck
from distlab.history.observations import Probe
from distlab.history.runs import Runs
from distlab.protocol.message import Message
from distlab.protocol.reports import BulkData
from distlab.scenario.model.scenario import Scenario


class EvaluationCheck(Check):
    name = "evaluation"
    description = "Checks that, with the same weights, each published result is the same on one rank as on several."
    Settings = EvaluationSettings
    kinds = MetricsCheck.kinds
    is_audited = True

    def observe(self, settings: EvaluationSettings) -> list[Probe]:
        return [Probe(results_probe, experiment=settings.experiment and settings.experiment.model_dump())]

    def needs(self, settings: EvaluationSettings) -> list[type[Message]]:
        return [BulkData]

    def variants(self, settings: EvaluationSettings, runs: Runs) -> dict[str, Scenario]:
        from distlab.checks.evaluation import concluding

        return concluding.runs_wanted(settings, runs)

    def found_settings(self, settings: EvaluationSettings, runs: Runs) -> dict[str, Any]:
        from distlab.checks.evaluation import concluding

        found = concluding.settings_found(settings, runs)
        return {self.name: found} if found else {}

    def judge(self, settings: EvaluationSettings, runs: Runs) -> Outcome:
        from distlab.checks.evaluation import concluding

        return concluding.outcome_of(settings, runs)

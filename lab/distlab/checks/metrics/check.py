"""The `metrics` check: published values are what the scenario says they should be."""

from __future__ import annotations

from typing import Any

from distlab.checks.base import Check, Outcome
from distlab.checks.metrics.settings import BARE_WORDS, Metrics
from distlab.history.observations import ReadValues
from distlab.history.runs import Runs
from distlab.protocol.events import FileKept, Recorded
from distlab.protocol.message import Message
from distlab.protocol.reports import Output
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.problems import Keys
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.model.sources import Source


class MetricsCheck(Check):
    name = "metrics"
    description = "Published values, and what each should equal."
    Settings = Metrics
    kinds = (FindingKind("metric-mismatch", "a published value is missing, or is not what it should be"),)

    def parts_with_names(self, settings: Metrics) -> list[tuple[Keys, object]]:
        return [((index,), source) for index, check in enumerate(settings.root) for source in check.sources()]

    def fit_settings(self, settings: Metrics, scenario: Scenario) -> Metrics | None:
        def can_be_read(source: Source) -> bool:
            return source.job in (None, *scenario.jobs) and scenario.has_rank(source.job, source.rank or 0)

        kept = [check for check in settings.root if all(map(can_be_read, check.sources()))]
        kept = [check for check in kept if not check.equals.every_rank or scenario.has_rank(check.published.job, 1)]
        return Metrics(kept) if kept else None

    def amend_schema(self, parts: dict[str, Any]) -> None:
        fields = {name: parts[name].get("properties", {}) for name in ("Equals", "MetricCheck", "Source")}
        # A metric check's options may stand beside `equals`, inside it, or inside its source.
        formula = {key: fields["Equals"].get(key, {}) for key in ("over", "weight", "divided_by", "window", "gaps")}
        for owner in ("MetricCheck", "Source"):
            fields[owner].update(formula)
        fields["Equals"].update({key: fields["MetricCheck"][key] for key in ("at", "tolerance", "abs_tolerance")})
        parts["Equals"] = {"anyOf": [{"type": "number"}, {"enum": list(BARE_WORDS)}, parts["Equals"]]}

    def observe(self, settings: Metrics) -> list[ReadValues]:
        # What the job passes to `record` is in the history already.
        return [
            ReadValues(source, check.reads_each_rank(source))
            for check in settings.root
            for source in check.sources()
            if source.kind != "recorded"
        ]

    def needs(self, settings: Metrics) -> set[type[Message]]:
        kinds = {source.kind for check in settings.root for source in check.sources()}
        needed: dict[str, type[Message]] = {"recorded": Recorded, "output": Output}
        # A file is read only if the run is known to have left it.
        return {needed.get(kind, FileKept) for kind in kinds}

    def variants(self, settings: Metrics, runs: Runs) -> dict[str, Scenario]:
        from distlab.checks.metrics.single_process import runs_still_needed

        return runs_still_needed(settings.root, runs)

    def judge(self, settings: Metrics, runs: Runs) -> Outcome:
        from distlab.checks.metrics import concluding

        return concluding.outcome_of(settings, runs)

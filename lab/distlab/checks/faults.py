"""The `faults` check: a run whose fault never fired has not tested it."""

from __future__ import annotations

from distlab.checks.base import Check, Outcome
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.protocol.events import FaultFired
from distlab.scenario.model.declarations import NoSettings
from distlab.scenario.model.scenario import Scenario


class FaultsCheck(Check):
    name = "faults"
    has_key = False

    def settings_in(self, scenario: Scenario) -> NoSettings | None:
        return NoSettings() if scenario.faults else None

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        fired = {event.index: event for event in runs.main.history.of(FaultFired)}
        outcome = Outcome(summary="; ".join(f"{each.kind} on {each.target} fired" for each in fired.values()))
        for index, fault in enumerate(runs.main.scenario.faults):
            if index not in fired:
                text = (
                    f"the fault `{fault.kind}` never fired: it waits until {fault.when.describe()}, and that did not "
                    "happen while its target ran. Check the trigger, or make the job longer"
                )
                outcome.unknown.append(Reason("fault-never-fired", text))
        return outcome

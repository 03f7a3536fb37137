"""The `faults` check: a run whose fault never fired has not tested it."""

from __future__ import annotations

from distlab.checks.base import Check, Outcome
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.protocol.events import FaultFired, FaultMissed
from distlab.scenario.model.declarations import NoSettings
from distlab.scenario.model.scenario import Scenario


class FaultsCheck(Check):
    name = "faults"
    has_key = False

    def settings_in(self, scenario: Scenario) -> NoSettings | None:
        return NoSettings() if scenario.faults else None

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        fired = {event.index: event for event in runs.main.history.of(FaultFired)}
        missed = {event.index: event.why for event in runs.main.history.of(FaultMissed)}
        faults = runs.main.scenario.faults
        at_step = {index: f" just after optimizer step {x.when.step}" for index, x in enumerate(faults) if x.when.step}
        told = (f"{each.kind} on {each.target} fired{at_step.get(index, '')}" for index, each in fired.items())
        outcome = Outcome(summary="; ".join(told))
        for index, fault in enumerate(faults):
            if index in missed:
                text = f"the fault `{fault.kind}` did not fire{at_step.get(index, '')}: {missed[index]}"
                outcome.unknown.append(Reason("fault-never-fired", text))
            elif index not in fired:
                text = (
                    f"the fault `{fault.kind}` never fired: it waits until {fault.when.describe()}, and that did not "
                    "happen while its target ran. Check the trigger, or make the job longer"
                )
                outcome.unknown.append(Reason("fault-never-fired", text))
        return outcome

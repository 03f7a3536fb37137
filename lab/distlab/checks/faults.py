"""The `faults` check: a run whose fault never fired has not tested it."""

from __future__ import annotations

from distlab.checks.outcome import Outcome
from distlab.history.history import History
from distlab.protocol.events import FaultFired
from distlab.scenario.model.scenario import Scenario


def check_faults(scenario: Scenario, history: History) -> Outcome:
    fired = {event.index: event for event in history.of(FaultFired)}
    unknown = [
        f"the fault `{fault.kind}` never fired: it waits until {fault.when.describe()}, and that did not happen "
        "while its target ran. Check the trigger, or make the job longer"
        for index, fault in enumerate(scenario.faults)
        if index not in fired
    ]
    return Outcome(unknown=unknown, summary="; ".join(f"{each.kind} on {each.target} fired" for each in fired.values()))

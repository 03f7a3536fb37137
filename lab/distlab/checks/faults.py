"""The `faults` check: a run whose fault never fired has not tested it, and a preempted job must heed its warning."""

from __future__ import annotations

from distlab.checks.base import Check, Outcome
from distlab.checks.failure.preempted import describe_save
from distlab.checks.preemption import GRACE_OUTLASTED, Grace
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.protocol.events import FaultFired, FaultMissed, Preempted, SaveHeld
from distlab.scenario.model.declarations import NoSettings
from distlab.scenario.model.faults import Fault
from distlab.scenario.model.scenario import Scenario


class FaultsCheck(Check):
    name = "faults"
    has_key = False
    kinds = (GRACE_OUTLASTED,)

    def settings_in(self, scenario: Scenario) -> NoSettings | None:
        return NoSettings() if scenario.faults else None

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        history, faults = runs.main.history, runs.main.scenario.faults
        fired = {event.index: event for event in history.of(FaultFired)}
        missed = {event.index: event.why for event in history.of(FaultMissed)}
        outcome = Outcome(summary="; ".join(_describe(history, faults[index], each) for index, each in fired.items()))
        for event in history.of(Preempted):
            Grace(history, event).judge(outcome)
        for index, fault in enumerate(faults):
            if index in missed:
                text = f"the fault `{fault.kind}` did not fire{_at_step(fault)}: {missed[index]}"
                outcome.unknown.append(Reason("fault-never-fired", text))
            elif index not in fired and fault.when.writing and not history.run.watched:
                text = f"the fault `{fault.kind}` never fired: the trigger `writing` needs the watcher"
                outcome.unknown.append(Reason("not-watched", text))
            elif index not in fired:
                text = (
                    f"the fault `{fault.kind}` never fired: it waits until {fault.when.describe()}, and that did not "
                    "happen while its target ran. Check the trigger, or make the job longer"
                )
                outcome.unknown.append(Reason("fault-never-fired", text))
        return outcome


def _at_step(fault: Fault) -> str:
    return f" just after optimizer step {fault.when.step}" if fault.when.step else ""


def _describe(history: History, fault: Fault, fired: FaultFired) -> str:
    text = f"{fired.kind} on {fired.target} fired{_at_step(fault)}"
    if pattern := fault.when.writing:
        saves = [
            each for each in history.of(SaveHeld) if each.time <= fired.time and history.matches(pattern, each.path)
        ]
        saves = [each for each in saves if history.roster.processes[each.process].ended >= fired.time]
        saves.sort(key=lambda each: history.actor(each).rank or 0)
        text += f" when {describe_save(history, saves[0])}" if saves else ""
    event = next((each for each in history.of(Preempted) if each.index == fired.index), None)
    if event is None or event.signal == "KILL":
        return text
    if not event.handlers:
        return f"{text}, and the job had no handler for SIG{event.signal}"
    if event.was_requested:
        return f"{text}, and after SIG{event.signal} the job asked to be requeued"
    return f"{text}, and the job {'ran on after' if event.outlasted else 'ended in time after'} SIG{event.signal}"

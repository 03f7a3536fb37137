"""distlab runs a distributed training job on a simulated cluster, and verifies what it did.

The names below are its Python API; its modules are private. Jobs import it for `record`, so each other name loads
only when it is used.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import SupportsFloat, SupportsInt

    from distlab.base.errors import LabError, ScenarioError
    from distlab.checks.base import Check, Outcome
    from distlab.history.history import History
    from distlab.history.observations import Probe, WatchFiles
    from distlab.history.result import CheckResult, Finding, Note, Result
    from distlab.history.roster import Actor
    from distlab.history.runs import Run, Runs
    from distlab.lab.api import Lab, load_scenario, open_run
    from distlab.lab.stored import StoredRun
    from distlab.probe.channel import current_stack, emit, emit_data
    from distlab.probe.patching import after_call, before_call, guarded, when_imported
    from distlab.protocol import events
    from distlab.protocol.events import ProcessEvent
    from distlab.scenario.model.declarations import FindingKind
    from distlab.scenario.model.scenario import Scenario
    from distlab.scenario.variants import on_one_rank, reshaped, undisturbed, with_job

__all__ = [
    "Actor",
    "Check",
    "CheckResult",
    "Finding",
    "FindingKind",
    "History",
    "Lab",
    "LabError",
    "Note",
    "Outcome",
    "Probe",
    "ProcessEvent",
    "Result",
    "Run",
    "Runs",
    "Scenario",
    "ScenarioError",
    "StoredRun",
    "WatchFiles",
    "after_call",
    "before_call",
    "current_stack",
    "emit",
    "emit_data",
    "events",
    "guarded",
    "load_scenario",
    "on_one_rank",
    "open_run",
    "record",
    "reshaped",
    "undisturbed",
    "when_imported",
    "with_job",
]

_HOMES = {
    "lab.api": "Lab load_scenario open_run",
    "lab.stored": "StoredRun",
    "base.errors": "LabError ScenarioError",
    "checks.base": "Check Outcome",
    "scenario.model.declarations": "FindingKind",
    "scenario.model.scenario": "Scenario",
    "history.result": "CheckResult Finding Note Result",
    "history.runs": "Run Runs",
    "history.history": "History",
    "history.roster": "Actor",
    "history.observations": "Probe WatchFiles",
    "protocol.events": "ProcessEvent",
    "probe.channel": "current_stack emit emit_data",
    "probe.patching": "after_call before_call guarded when_imported",
    "scenario.variants": "on_one_rank reshaped undisturbed with_job",
    "protocol": "events",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(__import__(f"distlab.{home}", fromlist=[name]), name)
                return value
        raise AttributeError(f"module 'distlab' has no attribute {name!r}")

    def __dir__():
        return __all__


def record(
    name: str, value: SupportsFloat, weight: SupportsFloat | None = None, step: SupportsInt | None = None
) -> None:
    """Tells the lab one of this rank's raw values, for a `recorded` source. Does nothing outside the lab."""
    from distlab.probe import channel
    from distlab.protocol.events import Recorded

    if channel.in_lab():
        channel.emit(
            Recorded(
                name=str(name),
                value=_plain(value),
                weight=None if weight is None else _plain(weight),
                step=None if step is None else int(step),
                stack=channel.stack_of()[-4:-1],
            )
        )


def _plain(number: SupportsFloat) -> float:
    # float() warns about a tensor that requires a gradient; item() does not.
    return float(number.item() if hasattr(number, "item") else number)

"""What an audit adds to the history of its first run. The lab records these itself."""

from distlab.protocol.events import Event
from distlab.protocol.message import kinds_in


class TrialRun(Event):
    """The audit ran the job on another cluster, and stored that as a variant."""

    name: str
    cluster: str
    """In words: what it has that the scenario's cluster lacks."""
    conditions: list[str]
    """The same, as values of `--condition`."""
    shared: list[str] = []
    """The folders that it shares, as values of `--shared`, if the project alone would not do."""


class TrialLeftOut(Event):
    what: str
    why: str


class ColdRun(Event):
    """The audit made one of its runs again from a cold start, and stored that as a variant."""

    name: str
    trial: str
    """Empty for the scenario's own cluster."""
    variant: str
    """Empty for the trial's own run."""


class BudgetSpent(Event):
    """There was no time left for a run that the check asked for."""

    check: str


KINDS = kinds_in([TrialRun, TrialLeftOut, ColdRun, BudgetSpent], Event)

"""Whether what a warm run found is also there from a cold start."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from distlab.checks.audit.runs import AuditRuns, Showing
from distlab.checks.files.nfs_conflicts import LOST_APPENDS
from distlab.checks.judging import Assessment, assess
from distlab.history.result import FAILURE_KINDS, Finding
from distlab.history.runs import Runs
from distlab.protocol.audit import ColdRun
from distlab.trials.causes import cause_of

_VARIANTS_REPEATED = 2
# A race shows only now and then, and no way of starting adds the order that it lacks.
_RACES = ("read-race", "stale-view")


class Place(NamedTuple):
    """One of an audit's runs."""

    trial: str
    variant: str


class Confirmation(NamedTuple):
    showing: Showing
    """The one to report."""
    is_confirmed: bool | None
    """None if no cold run could tell."""


class ColdRuns:
    def __init__(self, audit: AuditRuns) -> None:
        self._audit = audit
        self._assessments: dict[tuple[Place, ...], Assessment] = {}

    @property
    def _made(self) -> dict[Place, Runs]:
        stored, events = self._audit.stored, self._audit.given.main.history.of(ColdRun)
        return {Place(each.trial, each.variant): stored[each.name] for each in events if each.name in stored}

    def wanted(self) -> list[Place]:
        """The runs to make again. What they show may call for more."""
        wanted: list[Place] = []
        for bug in self._audit.bugs():
            for showing in self._worth_repeating(bug):
                if lacking := [place for place in self._places(showing) if place not in self._made]:
                    wanted += lacking
                    break
                if self._shows_cold(showing) is not False:
                    break
        return list(dict.fromkeys(wanted))

    def confirmation(self, bug: list[Showing]) -> Confirmation:
        for showing in self._worth_repeating(bug):
            if (shows := self._shows_cold(showing)) is not False:
                return Confirmation(showing, shows)
        beside = [each.finding for each in self._audit.showings_in(bug[0].trial)]
        return Confirmation(bug[0], None if comes_and_goes(bug[0].finding, beside) else False)

    def _worth_repeating(self, bug: list[Showing]) -> Iterator[Showing]:
        """The plainest cluster, and then the one that makes the bug likeliest."""
        yield bug[0]
        if bug[-1].trial != bug[0].trial:
            yield bug[-1]

    def _places(self, showing: Showing) -> tuple[Place, ...]:
        runs = self._audit.runs_of(showing.trial)
        named = {name: runs[name] for name in showing.finding.runs[:_VARIANTS_REPEATED] if name in runs}
        behind = named or {"": runs.main}
        return tuple(Place(showing.trial, name) for name, run in behind.items() if run.history.run.warm)

    def _shows_cold(self, showing: Showing) -> bool | None:
        places, made = self._places(showing), self._made
        if not places:
            return True
        if not all(place in made for place in places):
            return None
        if places not in self._assessments:
            warm = self._audit.runs_of(showing.trial)
            cold = {place.variant: made[place].main for place in places}
            self._assessments[places] = assess(Runs(cold.pop("", warm.main), warm.variants | cold))
        outcome = self._assessments[places].outcomes.get(showing.check)
        beside = [each.finding for each in self._audit.showings_in(showing.trial)]
        if outcome and is_among(showing.finding, outcome.findings, beside):
            return True
        return None if outcome is None or outcome.unknown else False


def comes_and_goes(finding: Finding, beside: list[Finding]) -> bool:
    """Whether it is a race, or the failure of a rank at the line or over the file of a race that it lost."""
    if finding.kind not in FAILURE_KINDS:
        return finding.kind in _RACES or LOST_APPENDS in finding.what
    return any(
        (race.source and race.source == finding.source) or (race.path and race.path in finding.message)
        for race in beside
        if race.kind in _RACES and {*race.ranks} & {*finding.ranks}
    )


def is_among(finding: Finding, cold: list[Finding], warm: list[Finding]) -> bool:
    """Whether the cold findings repeat this one of the warm ones."""
    # One fault may end a job in several ways, by which rank gets to it first.
    if finding.kind in FAILURE_KINDS:
        return any(each.kind in FAILURE_KINDS for each in cold)
    # A bug may show at another line this time, but one that was found beside it does not vouch for it.
    others = {cause_of(each) for each in warm} - {cause_of(finding)}
    return any(each.kind == finding.kind and cause_of(each) not in others for each in cold)

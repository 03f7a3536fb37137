"""Which other clusters an audit tries, given what its runs have shown so far."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distlab.base.paths import is_within
from distlab.checks.audit.runs import GIVEN, SHARED, AuditRuns
from distlab.checks.files.outside import as_typed, folders_outside, may_be_shared
from distlab.checks.planning import ActiveCheck, active_checks
from distlab.protocol.audit import TrialLeftOut, TrialRun
from distlab.scenario.model.conditions import Condition, Nfs, PortThief, SharedDisk, ShuffledRanks, SlowDisk
from distlab.scenario.model.scenario import Audit, Scenario
from distlab.scenario.variants import has_open_disks, with_cluster
from distlab.trials.conditions import between_nodes, suggested_by_deeds
from distlab.trials.leads import Leads, leads_of
from distlab.trials.space import Space
from distlab.trials.trial import Trial, describe_ingredient

_MOST_SUGGESTED = 4


class PlannedTrial(NamedTuple):
    event: TrialRun
    scenario: Scenario


class TrialPlan:
    """Each step is chosen once the one before it has been run, or has been given up."""

    def __init__(self, audit: AuditRuns, can_skew_clocks: bool, is_a_forecast: bool = False) -> None:
        """A forecast takes it that the job will get to its end on a shared disk, until that has been tried."""
        self._is_a_forecast = is_a_forecast
        self._audit = audit
        self._scenario = audit.given.main.scenario
        self._space = Space(self._scenario)
        self._can_skew_clocks = can_skew_clocks
        self._may_share = has_open_disks(self._scenario)
        self._outside = self._folders_to_share() if self._may_share else []
        self._planned = {self._space.given}
        self._names: dict[Trial, str] = {}

    def __iter__(self) -> Iterator[PlannedTrial | TrialLeftOut]:
        audit = self._audit
        if self._may_share and (self._leads().writes or self._outside or not audit.has_succeeded(GIVEN)):
            yield from self._plan([SharedDisk()])
        if not audit.has_succeeded(GIVEN) and not audit.has_succeeded(SHARED):
            yield TrialLeftOut(what="other clusters", why="the job must first get to its end on this one")
            return
        disks: list[Condition] = [] if audit.has_succeeded(GIVEN) else [SharedDisk()]
        leads, left_out = self._leads(), dict[str, str]()
        for noted in leads.suggested[:_MOST_SUGGESTED]:
            yield from self._plan([each for each in noted.ingredients if isinstance(each, Condition)])
        general = between_nodes(self._can_skew_clocks, left_out) if self._scenario.cluster.nodes > 1 else []
        if self._scenario.cluster.pods:
            # A pod's index decides its rank.
            general = [each for each in general if not isinstance(each, ShuffledRanks)]
        yield from (TrialLeftOut(what=what, why=why) for what, why in left_out.items())
        for conditions in suggested_by_deeds(leads, {}):
            if isinstance(conditions[0], PortThief):
                general += conditions
            elif self._has_a_disk_to_slow() and not self._has_slowed(conditions[-1]):
                # No note suggests a race here. A fault may be meant to fall within a delay.
                yield from self._plan(conditions, may_end_delays=not self._scenario.faults)
        if leads.shares_files and self._scenario.cluster.nodes > 1 and self._has_a_shared_disk():
            yield from self._plan([Nfs()])
        # These rarely matter, so they share a run, and are told apart only if it shows something new.
        yield from self._plan([*disks, *general])
        for condition in general:
            if self._has_news([*disks, *general]):
                yield from self._plan([*disks, condition])

    def _folders_to_share(self) -> list[str]:
        """Those beside the project that hold checkpoints."""
        history = self._audit.given.main.history
        private = [history.absolute(each) for each in self._scenario.cluster.private]
        return [
            as_typed(history, folder)
            for folder in folders_outside(history)
            if may_be_shared(history, folder) and not any(is_within(folder, each) for each in private)
        ]

    def _leads(self) -> Leads:
        leads = Leads()
        for name in (GIVEN, *([SHARED] if SHARED in self._audit.trials else [])):
            trial = self._trial([SharedDisk()] if name == SHARED else [])
            leads |= leads_of(self._audit.runs_of(name).main.history, trial, self._audit.assessment(name).notes)
        return leads

    def _has_a_shared_disk(self) -> bool:
        if self._may_share:
            return self._audit.has_succeeded(SHARED) or (self._is_a_forecast and SHARED not in self._audit.trials)
        return bool(self._scenario.cluster.shared or self._scenario.cluster.shares_the_project)

    def _has_a_disk_to_slow(self) -> bool:
        return self._has_a_shared_disk() or (not self._may_share and max(self._space.given.shape) > 1)

    def _has_slowed(self, condition: Condition) -> bool:
        """Whether a note has asked for the same writer to be slow, on the same disks."""
        return isinstance(condition, SlowDisk) and any(
            isinstance(each, SlowDisk) and each.rank == condition.rank
            for trial in self._planned
            if not self._may_share or SharedDisk() in trial.ingredients
            for each in trial.ingredients
        )

    def _has_news(self, conditions: Sequence[Condition]) -> bool:
        """Whether some bug has shown under all of these together, and on no plainer cluster."""
        name = self._names.get(self._trial(conditions))
        return any(bug[0].trial == name for bug in self._audit.bugs())

    def _trial(self, conditions: Sequence[Condition]) -> Trial:
        return self._space.given.plus(each for each in conditions if self._may_share or each != SharedDisk())

    def _plan(self, conditions: Sequence[Condition], may_end_delays: bool = False) -> Iterator[PlannedTrial]:
        trial = self._trial(conditions)
        if trial in self._planned or not self._space.allows(trial):
            return
        self._planned.add(trial)
        added = [each for each in trial.ingredients if each not in self._space.given.ingredients]
        own = [each for each in added if isinstance(each, Condition)]
        name = re.sub(r"[^\w]+", "-", "-".join(each.name for each in own))[:70]
        name += f"-{len(self._planned)}" * (name in self._names.values())
        self._names[trial] = name
        event = TrialRun(name=name, cluster=", ".join(map(_in_words, own)), conditions=[*map(_as_flag, own)])
        scenario = self._space.scenario_for(trial)
        if self._outside and scenario.cluster.shares_the_project:
            event.shared = [".", *self._outside]
            event.cluster += f" (the project and {', '.join(self._outside)})" * (name == SHARED)
            scenario = with_cluster(scenario, shared=event.shared)
        if may_end_delays:
            briefer = (_until_others_wait(each) if each in own else each for each in scenario.cluster.conditions)
            scenario = with_cluster(scenario, conditions=list(briefer))
        yield PlannedTrial(event, self._with_its_checks(scenario, name))

    def _with_its_checks(self, trial: Scenario, name: str) -> Scenario:
        """An experiment is made again only on the other disks, and only if it may come out otherwise there."""
        is_open = not self._audit.has_succeeded(GIVEN)
        off = {
            active.name: False
            for active in active_checks(self._scenario)
            if active.check.is_audited and not (name == SHARED and (is_open or self._may_differ_when_shared(active)))
        }
        audit = Audit(clusters=False) if name == SHARED else None
        return trial.model_copy(update={"checks": trial.checks | off, "audit": audit})

    def _may_differ_when_shared(self, active: ActiveCheck) -> bool:
        if not active.check.rests_on_disks:
            return False
        outcome = self._audit.assessment(GIVEN).outcomes.get(active.name)
        has_held = outcome is not None and not (outcome.findings or outcome.unknown)
        is_yet_to_be_made = self._is_a_forecast and outcome is not None and not self._audit.given.variants
        if not (has_held or is_yet_to_be_made):
            return True
        return active.check.may_differ_on_a_shared_disk(active.settings, self._audit.given)


def _until_others_wait(condition: Condition) -> Condition:
    return condition.model_copy(update={"until_others_wait": True}) if isinstance(condition, SlowDisk) else condition


def _in_words(condition: Condition) -> str:
    """A slow disk's delay follows from the run, and the scorecard is to be the same each time."""
    if isinstance(condition, SlowDisk):
        return f"a slow disk for rank {condition.rank}"
    return "a shared disk" if isinstance(condition, SharedDisk) else describe_ingredient(condition)


def _as_flag(condition: Condition) -> str:
    settings = condition.model_dump(mode="json", exclude_defaults=True)
    spelled = ", ".join(f"{key}: {json.dumps(value).removesuffix('.0')}" for key, value in settings.items())
    return f"{condition.name}: {{{spelled}}}" if settings else condition.name

"""The search. It knows runs only through `Runner`, so that tests can put a model in the place of a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Literal, Protocol

from distlab.history.result import FAILURE_KINDS, Finding
from distlab.hunt.deeds import refusal
from distlab.hunt.plan import Plan, Scope, make_plan
from distlab.hunt.result import Failure, HuntResult
from distlab.hunt.shrink import shrink
from distlab.hunt.sighting import Sighting
from distlab.scenario.model.conditions import SlowDisk
from distlab.trials.causes import Cause, cause_of, group_by_cause
from distlab.trials.conditions import slow_disk
from distlab.trials.leads import Leads
from distlab.trials.space import Space
from distlab.trials.trial import ONE_RANK, Trial

Purpose = Literal["start", "search", "shrink", "repeat"]
_FROM_A_RACE = (*FAILURE_KINDS, "read-race")
_REPEATS = 3
_OUT_OF_BUDGET = "the budget ran out; raise --budget"
_ATTEMPTS_PER_CAUSE = 3


class OutOfTime(Exception):
    """The budget has no room for the run, or ran out during it."""


class Runner(Protocol):
    def run(self, trial: Trial, purpose: Purpose) -> Sighting:
        """Raises OutOfTime, but never for a run at the start."""

    def confirm(self, trial: Trial, like: Sighting) -> Sighting:
        """Runs it cold, whatever is left of the budget."""


class Search:
    def __init__(
        self,
        space: Space,
        runner: Runner,
        scope: Scope,
        stops_at_first: bool = False,
        on_failure: Callable[[Failure], None] = lambda _: None,
    ) -> None:
        self.outcome = HuntResult()
        self._space = space
        self._runner = runner
        self._scope = scope
        self._stops_at_first = stops_at_first
        self._on_failure = on_failure
        self._leads = Leads()
        self._sightings: dict[Trial, list[Sighting]] = defaultdict(list)
        self._cold: dict[Trial, Sighting] = {}
        self._attempts: Counter[Cause] = Counter()
        self._of_one_rank: set[Cause] = set()
        """Findings that say only that the job was not made for one rank."""
        self._needs_its_ranks = False
        self._done: set[Trial] = set()

    def run(self) -> HuntResult:
        why_stopped = _OUT_OF_BUDGET
        try:
            with contextlib.suppress(OutOfTime):
                why_stopped = self._start() or self._search()
        except KeyboardInterrupt:
            self.outcome.interrupted, why_stopped = True, "the hunt was interrupted"
        plan = self._plan()
        for trial in plan.trials:
            # The shrinker may have been there first.
            if trial not in self._done and (seen := self._sightings[trial]) and self._is_explained(seen[0]):
                self._done.add(trial)
                self.outcome.covered[trial] = seen[0]
        left = [each for each in plan.trials if each not in self._done]
        self.outcome.not_covered += [(str(each), why_stopped) for each in left]
        self.outcome.beyond_budget += len(left) if why_stopped == _OUT_OF_BUDGET else 0
        self.outcome.not_covered += plan.left_out.items()
        if not self.outcome.reason and not self._has_tested_a_cluster():
            self.outcome.reason = f"no run of several ranks came to a verdict: {self.outcome.not_covered[0][1]}"
        return self.outcome

    def _is_explained(self, sighting: Sighting) -> bool:
        known = {cause for each in self.outcome.failures for cause in each.causes}
        return sighting.verdict != "unknown" and known.issuperset(map(cause_of, sighting.findings))

    def _has_tested_a_cluster(self) -> bool:
        is_all_there_is = self._space.lead is None and bool(self.outcome.covered)
        return (
            bool(self.outcome.failures) or is_all_there_is or any(sum(each.shape) > 1 for each in self.outcome.covered)
        )

    def _plan(self) -> Plan:
        can_reshape = self._space.lead is not None and not self._needs_its_ranks
        plan = make_plan(self._space.given, self._leads, self._scope, can_reshape)
        if not can_reshape:
            why = self._space.why_not(Trial((*self._space.given.shape, 1)))
            plan.left_out["other shapes"] = why or "the job does not run on one rank, so it may need the shape given"
        return plan

    def _start(self) -> str | None:
        """Runs one rank, and then the scenario as given. Returns why the search cannot go on, if it cannot."""
        alone, given = Trial(ONE_RANK), self._space.given
        first = self._sight(alone, "start") if self._space.allows(alone) else None
        second = self._sight(given, "start")
        if first and alone != given:
            self._learn_from_one_rank(first, second)
        self._examine(given, second)
        if second.verdict == "unknown":
            self.outcome.reason = second.reason
            return "the scenario as given came to no verdict"
        return None

    def _learn_from_one_rank(self, first: Sighting, second: Sighting) -> None:
        seen_on_the_cluster = set(map(cause_of, second.findings))
        own = [each for each in first.findings if cause_of(each) not in seen_on_the_cluster]
        if refused := refusal(first.deeds, second.deeds, ranks=1):
            self._sightings[Trial(ONE_RANK)][0] = Sighting("unknown", reason=refused)
            self.outcome.not_covered.append((str(Trial(ONE_RANK)), refused))
            return
        if first.verdict == "unknown":
            self.outcome.not_covered.append((str(Trial(ONE_RANK)), first.reason))
            self._needs_its_ranks = first.timed_out_after_s is not None
            self.outcome.beyond_budget += self._needs_its_ranks
            return
        self._of_one_rank = set(map(cause_of, own))
        self._needs_its_ranks = any(each.kind in (*FAILURE_KINDS, "world-mismatch") for each in own)
        if own:
            self.outcome.notes.append(f"on one rank only, and so not counted: {own[0].kind}: {own[0].message}")
        else:
            self.outcome.covered[Trial(ONE_RANK)] = first

    def _search(self) -> str:
        while not (self._stops_at_first and any(each.is_settled for each in self.outcome.failures)):
            trial = next((each for each in self._plan().trials if each not in self._done), None)
            if trial is None:
                break
            if why := self._space.why_not(trial) or self._hidden_by(trial):
                self._done.add(trial)
                self.outcome.not_covered.append((str(trial), why))
            else:
                self._examine(trial, self._sight(trial, "search"))
        return "--first stopped the hunt"

    def _hidden_by(self, trial: Trial) -> str | None:
        for each in self.outcome.failures:
            if each.is_settled and each.sighting.has_failed and trial.contains(each.trial):
                return f"the {each.cause.kind} would end the job first; fix it and hunt again"
        return None

    def _sight(self, trial: Trial, purpose: Purpose, nth: int = 0) -> Sighting:
        sightings = self._sightings[trial]
        if len(sightings) <= nth:
            sightings.append(self._runner.run(trial, purpose))
            self._leads |= sightings[-1].leads
        return sightings[nth]

    def _examine(self, trial: Trial, sighting: Sighting) -> None:
        self._done.add(trial)
        if sighting.verdict == "unknown":
            self.outcome.not_covered.append((str(trial), sighting.reason))
            return
        if sighting.findings and self._of_one_rank.issuperset(map(cause_of, sighting.findings)):
            self.outcome.not_covered.append((str(trial), "it fails as one rank does, for not being the shape given"))
            return
        self.outcome.covered[trial] = sighting
        for group in group_by_cause(sighting.findings):
            causes = set(map(cause_of, group))
            known = next((each for each in self.outcome.failures if each.causes & causes), None)
            if known:
                known.causes |= causes
            is_enough = self._stops_at_first and any(each.is_settled for each in self.outcome.failures)
            if not (known and known.is_settled) and not causes <= self._of_one_rank and not is_enough:
                self._pursue(trial, sighting, group, known)

    def _pursue(self, trial: Trial, sighting: Sighting, group: list[Finding], known: Failure | None) -> None:
        """Tries each of a bug's findings in turn: a race may crash only now and then, and always write twice."""
        causes = set(map(cause_of, group))
        if known is None:
            known = Failure(group, trial, sighting, causes)
            self.outcome.failures.append(known)
        ranked = sorted(group, key=lambda each: each.source is None and each.path is not None)
        for cause in list(dict.fromkeys(map(cause_of, ranked)))[:_ATTEMPTS_PER_CAUSE]:
            self._attempts[cause] += 1
            if self._attempts[cause] > _ATTEMPTS_PER_CAUSE:
                continue
            found = self._pin_down(trial, cause)
            if found.is_settled or not known.is_confirmed:
                found.causes |= known.causes
                found.file = known.file
                vars(known).update(vars(found))
                self._on_failure(known)
            if known.is_settled:
                return

    def _pin_down(self, trial: Trial, cause: Cause) -> Failure:
        """Shrinks, and then walks back up to the smallest trial that fails every time, and cold too."""
        path, is_smallest = [trial], False
        with contextlib.suppress(OutOfTime):
            path += self._with_race_widened(trial, cause)
            is_slowed = _is_slowed(path[-1])
            for each in shrink(path[-1], lambda each: self._is_as_good(each, cause, is_slowed)):
                path.append(each)
            is_smallest = True
        for each in reversed(path):
            if not self._is_steady(each, cause) and each is not trial:
                continue
            like = next(seen for seen in self._sightings[each] if _has(seen, cause))
            if each not in self._cold:
                self._cold[each] = self._runner.confirm(each, like)
            if _has(self._cold[each], cause) or each is trial:
                break
        return dataclasses.replace(self._failure(each, cause, like), is_smallest=is_smallest)

    def _with_race_widened(self, trial: Trial, cause: Cause) -> list[Trial]:
        """A reader that got to a file first may not do so next time, unless the writer is slow."""
        writer = self._sightings[trial][0].racing_writer
        if writer is None or cause.kind not in _FROM_A_RACE or _is_slowed(trial):
            return []
        job = None if writer[0] == self._space.scenario.main_job else writer[0]
        slowed = Trial(trial.shape, (*trial.ingredients, slow_disk(self._leads, writer[1], job)))
        return [slowed] if self._space.allows(slowed) and self._shows(slowed, cause, "shrink") else []

    def _is_as_good(self, trial: Trial, cause: Cause, was_slowed: bool) -> bool:
        if not (self._space.allows(trial) and self._shows(trial, cause, "shrink")):
            return False
        is_luck = cause.kind in _FROM_A_RACE and self._sightings[trial][0].racing_writer and not _is_slowed(trial)
        return not (was_slowed and is_luck)

    def _shows(self, trial: Trial, cause: Cause, purpose: Purpose, nth: int = 0) -> bool:
        return _has(self._sight(trial, purpose, nth), cause)

    def _is_steady(self, trial: Trial, cause: Cause) -> bool:
        """As far as the budget lets us tell."""
        try:
            return all(self._shows(trial, cause, "repeat", nth) for nth in range(_REPEATS))
        except OutOfTime:
            return True

    def _failure(self, trial: Trial, cause: Cause, warm: Sighting) -> Failure:
        cold = self._cold[trial]
        is_confirmed = _has(cold, cause)
        sighting = cold if is_confirmed else warm
        group = next(each for each in group_by_cause(sighting.findings) if cause in map(cause_of, each))
        runs = [*self._sightings[trial], cold]
        return Failure(
            sorted(group, key=lambda each: cause_of(each) != cause),
            trial,
            sighting,
            set(map(cause_of, group)),
            shown=sum(_has(each, cause) for each in runs),
            runs=len(runs),
            is_confirmed=is_confirmed,
        )


def _is_slowed(trial: Trial) -> bool:
    return any(isinstance(each, SlowDisk) for each in trial.ingredients)


def _has(sighting: Sighting, cause: Cause) -> bool:
    return cause in map(cause_of, sighting.findings)

"""Runs trials on real clusters, within a budget."""

from __future__ import annotations

import dataclasses
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import FAILURE_KINDS, Result
from distlab.hunt.deeds import Deeds, deeds_of, refusal
from distlab.hunt.search import OutOfTime, Purpose
from distlab.hunt.sighting import Sighting, racing_writer, refuses_its_size, working_seconds
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner
from distlab.protocol.events import JobEnded
from distlab.scenario.model.scenario import Scenario
from distlab.trials.leads import leads_of
from distlab.trials.space import Space
from distlab.trials.trial import ONE_RANK, Shape, Trial

# The cold run, and the file that the user gets, keep the scenario's own `hang_after`.
_QUICK_HANG_S = 5.0
# A job that takes this much longer than it ever did is stuck: several ranks share the cores that one had.
_PATIENCE_FACTOR, _PATIENCE_S = 8, 30.0
_SHORTEST_START_S = 60.0


class Listener:
    """Hears of each run. This base class shows nothing."""

    def began(self, trial: Trial, purpose: str) -> None:
        """A run is starting."""

    def ended(self, trial: Trial, purpose: str, sighting: Sighting) -> None:
        """It is over."""


def scenario_to_keep(space: Space, trial: Trial, like: Sighting) -> Scenario:
    """The trial as the user gets it. If it never ended, it has a limit that leaves room for a cold start."""
    scenario = space.scenario_for(trial)
    if like.timed_out_after_s is None:
        return scenario
    return scenario.model_copy(update={"timeout": min(scenario.timeout, round(like.timed_out_after_s + _PATIENCE_S))})


class LabRunner:
    def __init__(
        self,
        lab: Runner,
        space: Space,
        options: RunOptions,
        folder: Path,
        budget_s: float,
        starts_warm: bool,
        listener: Listener,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runs = 0
        self._lab = lab
        self._space = space
        self._options = options
        self._folder = folder
        self._budget_s = budget_s
        self._warm = (space.scenario.warm or True) if starts_warm else False
        self._listener = listener
        self._clock = clock
        self._began = clock()
        self._durations: list[float] = []
        """Of the runs in which every job got to its end."""
        self._usual = Deeds()
        """What the job does in the shape given."""
        self._shapes_taken: set[Shape] = set()
        """Those on which the job has done its work. What fails there under a condition is no refusal."""

    @property
    def seconds(self) -> float:
        return self._clock() - self._began

    def run(self, trial: Trial, purpose: Purpose) -> Sighting:
        scenario, left_s = self._space.scenario_for(trial), self._budget_s - self.seconds
        patience_s = scenario.timeout
        if self._durations:
            patience_s = min(patience_s, _PATIENCE_S + _PATIENCE_FACTOR * max(self._durations))
        # Without the two runs at the start nothing can be said, so they get room whatever is left.
        if purpose == "start" and self._durations:
            room_s = max(left_s, _SHORTEST_START_S + 2 * max(self._durations))
        elif purpose == "start":
            room_s = max(self._budget_s / 3, min(2 * self._budget_s, _SHORTEST_START_S))
        elif (room_s := left_s) <= min(self._durations, default=0):
            raise OutOfTime
        changes = {"warm": self._warm, "hang_after": min(scenario.hang_after, _QUICK_HANG_S)}
        scenario = scenario.model_copy(update={**changes, "timeout": round(min(patience_s, room_s), 1) or 0.1})
        sighting = self._perform(trial, purpose, scenario, is_cut=room_s < patience_s)
        if room_s < patience_s and sighting.timed_out_after_s and not sighting.findings and purpose != "start":
            raise OutOfTime
        return sighting

    def confirm(self, trial: Trial, like: Sighting) -> Sighting:
        scenario = scenario_to_keep(self._space, trial, like).model_copy(update={"warm": False})
        is_cut = like.timed_out_after_s is not None and not like.has_failed
        sighting = self._perform(trial, "confirm", scenario, is_cut)
        return dataclasses.replace(sighting, timed_out_after_s=like.timed_out_after_s)

    def _perform(self, trial: Trial, purpose: str, scenario: Scenario, is_cut: bool) -> Sighting:
        self.runs += 1
        is_cold = purpose == "confirm"
        out = self._folder / f"{self.runs:03}-{purpose}-{re.sub(r'[^a-z0-9]+', '-', str(trial))[:60].strip('-')}"
        options = dataclasses.replace(self._options, out=out, writes_report=is_cold, reuses_cluster=not is_cold)
        self._listener.began(trial, purpose)
        result = self._lab.run(scenario, options)
        history = RunFolder(out).read_history()
        sighting = self._read(trial, scenario, result, history, deeds_of(history, RunFolder(out).logs), is_cut)
        if purpose == "start" and trial == self._space.given:
            self._usual = sighting.deeds
        has_ended_well = bool(history.of(JobEnded)) and all(each.has_succeeded for each in history.of(JobEnded))
        may_have_refused = trial.shape == ONE_RANK != self._space.given.shape and sighting.deeds.are_only_words
        if has_ended_well and sighting.verdict != "unknown" and trial.shape != ONE_RANK:
            self._shapes_taken.add(trial.shape)
        if has_ended_well and not is_cold and not may_have_refused:
            self._durations.append(working_seconds(history))
        if sighting.verdict == "pass":
            # Dozens of runs would each keep their checkpoints.
            shutil.rmtree(out, ignore_errors=True)
            sighting = dataclasses.replace(sighting, folder=None)
        self._listener.ended(trial, purpose, sighting)
        return sighting

    def _read(
        self, trial: Trial, scenario: Scenario, result: Result, history: History, deeds: Deeds, is_cut: bool
    ) -> Sighting:
        """Leaves out the findings that the hunt brought about itself, by its time limit or by its choice of shape."""
        findings, reason = result.findings, "; ".join(result.reasons)
        timed_out = {each.job for each in history.of(JobEnded) if each.how == "timeout"}
        if timed_out and is_cut:
            findings = [each for each in findings if each.kind not in FAILURE_KINDS or each.job not in timed_out]
            reason = (
                f"the job still ran after {scenario.timeout:g} s, which is all that the budget gave it; "
                "stop it early with --until, or raise --budget"
            )
        if refused := self._refusal(trial, result, history, deeds):
            findings, reason = [], refused
        has_failed = any(each.kind in FAILURE_KINDS for each in findings)
        return Sighting(
            verdict="fail" if findings else "pass" if result.verdict == "pass" and not refused else "unknown",
            findings=findings,
            reason=reason,
            leads=leads_of(history, trial, result.notes),
            has_failed=has_failed,
            racing_writer=racing_writer(history) if findings else None,
            timed_out_after_s=scenario.timeout if timed_out else None,
            seconds=result.seconds or 0,
            folder=result.folder,
            deeds=deeds,
        )

    def _refusal(self, trial: Trial, result: Result, history: History, deeds: Deeds) -> str | None:
        space, shape, given = self._space, trial.shape, self._space.given.shape
        starts_own_ranks = space.lead is not None and space.scenario.jobs[space.lead].traits.command_starts_ranks
        sizes_taken = {1, sum(given), *map(sum, self._shapes_taken)}
        for finding in result.findings:
            if sum(shape) not in sizes_taken and refuses_its_size(history, finding):
                return f"the job does not take this number of ranks: {finding.message}"
            if finding.kind == "world-mismatch" and starts_own_ranks and not set(shape) <= set(given):
                return "the command does not follow NPROC_PER_NODE"
        return None if shape in (given, *self._shapes_taken) else refusal(deeds, self._usual, sum(shape))

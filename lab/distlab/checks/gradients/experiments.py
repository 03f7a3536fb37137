"""The variants of `gradients`: the ranks' first steps, and one process's on the samples that a trial names."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distlab.base.words import counted
from distlab.checks.experiment_gpus import WITH_ALL_GPUS, may_want_more_gpus, with_gpus_for
from distlab.checks.gradients.settings import Gradients, Trial
from distlab.checks.gradients.steps import Step, read_sketches, read_steps
from distlab.checks.gradients.subject import NotComparable, Subject
from distlab.checks.one_rank import only_on_one_rank, why_not_one_rank
from distlab.history.result import Reason
from distlab.history.runs import MissingEvidence, Runs
from distlab.history.unstored import held
from distlab.protocol.gradients import DRAWS_NAME, MOST_BYTES_OF_DRAWS
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import only_for, undisturbed

RANKS, ONE_PROCESS, _ACCUMULATING, _TRIALS = (
    f"gradients-{name}" for name in ("ranks", "one-process", "one-process-accumulating", "trials")
)
# A job of few steps has room for few trials in a run.
_MOST_RUNS_OF_TRIALS = 8


@dataclass
class RunWanted(Exception):
    name: str
    scenario: Callable[[], Scenario]


class Experiments:
    """Each method raises RunWanted if its run has not been made, and NotComparable if that did not work."""

    def __init__(self, subject: Subject, runs: Runs) -> None:
        self._subject, self._runs = subject, runs
        self.world, self.steps_in_a_round = subject.experiment.world, subject.experiment.steps_in_a_round
        self.stretch = 1
        self.reference = ONE_PROCESS
        """The variant in which one process stepped on the samples of all ranks."""
        self._tried: dict[Trial, list[Step]] = {}
        self._runs_of_trials = 0
        self._source = self._suffix = ""

    def ranks(self) -> list[Step]:
        if RANKS not in self._runs:
            raise RunWanted(RANKS, lambda: self._scenario(RANKS, Gradients(experiment=self._subject.experiment)))
        steps = read_steps(self._runs[RANKS], self._subject.job, self.world)
        if len(steps) < self._subject.experiment.rounds * self.steps_in_a_round:
            raise NotComparable(f"the job did not take its first steps again in the experiment; see references/{RANKS}")
        self._source = "".join(each.draws[:8] for each in steps[-1].sketches)
        if any(each.has_lost_draws for each in steps[-1].sketches):
            raise NotComparable(
                f"a rank's samples for one step cannot be pickled, or take more than {MOST_BYTES_OF_DRAWS >> 20} MB, "
                "so one process could not be given them; use a smaller batch"
            )
        return steps

    def one_process(self) -> list[Step]:
        """Its steps on the samples of all ranks."""
        trials = [Trial(round=each, ranks=tuple(range(self.world))) for each in range(self._subject.experiment.rounds)]
        steps, backwards = self._run(ONE_PROCESS, trials), self._subject.experiment.backwards
        self._require_one_rank()
        if not steps and may_want_more_gpus(self._runs.main, self._subject.job):
            self._suffix, self.reference = WITH_ALL_GPUS, ONE_PROCESS + WITH_ALL_GPUS
            steps = self._run(ONE_PROCESS, trials)
            self._require_one_rank()
        if not steps:
            raise NotComparable(
                f"the job took no step as one process; see references/{ONE_PROCESS}. Let it run with a world size of 1"
            )
        if (own := max(1, len(steps[0].first.losses))) == backwards:
            return steps
        if own % backwards or self.world % (own // backwards):
            raise NotComparable(
                f"one process accumulates over {counted(own, 'backward call')} and a rank over {backwards}, "
                "so the ranks' batches cannot be dealt out to it"
            )
        self.stretch, self.reference = own // backwards, _ACCUMULATING + self._suffix
        return self._run(_ACCUMULATING, trials)

    def _require_one_rank(self) -> None:
        if why := why_not_one_rank(self._runs[ONE_PROCESS + self._suffix], self._subject.job):
            raise NotComparable(why)

    def trials(self, wanted: Sequence[Trial], place: int) -> list[Step | None]:
        """The step at that place in each one's round. None if the process could not be given its samples."""
        while (left := [each for each in wanted if each not in self._tried]) and (
            self._runs_of_trials < _MOST_RUNS_OF_TRIALS
        ):
            self._runs_of_trials += 1
            steps, length = self._run(f"{_TRIALS}-{self._runs_of_trials}", left), self.steps_in_a_round
            rounds = [steps[at : at + length] for at in range(0, len(steps) - length + 1, length)]
            done = {trial: own for trial, own in zip(left, rounds, strict=False) if own[-1].first.is_served}
            self._tried |= done or {each: [] for each in left}
        return [next(iter(self._tried.get(each, [])[place:]), None) for each in wanted]

    def require_one_source(self) -> None:
        """The ranks' run may be made again, from a cold start, and a job that seeds from the clock then differs."""
        settings = self._runs[ONE_PROCESS].scenario.checks["gradients"] if ONE_PROCESS in self._runs else None
        if isinstance(settings, Gradients) and settings.source != self._source:
            raise MissingEvidence(Reason("unstable", "the job drew other samples when it was run again"))

    def _run(self, name: str, trials: Sequence[Trial]) -> list[Step]:
        name += self._suffix
        if name in self._runs:
            return read_steps(self._runs[name], self._subject.job, 1)
        changes = {"trials": tuple(trials), "rounds": len(trials), "stretch": self.stretch}
        experiment = self._subject.experiment.model_copy(update=changes)
        raise RunWanted(
            name,
            lambda: self._scenario(name, Gradients(experiment=experiment, source=self._source, draws=self._draws())),
        )

    def _draws(self) -> list[str]:
        ranks = self._runs[RANKS]
        data = (held(ranks.history, process, DRAWS_NAME) for process in read_sketches(ranks, self._subject.job))
        return [base64.b64encode(each).decode() for each in data]

    def _scenario(self, name: str, settings: Gradients) -> Scenario:
        main, job, experiment = self._runs.main, self._subject.job, settings.experiment
        assert experiment is not None
        scenario = with_gpus_for(name, only_for(undisturbed(main.scenario), gradients=settings), main, job)
        if experiment.trials:
            scenario = only_on_one_rank(scenario, job)
        jobs: dict[str, Any] = {key: each for key, each in scenario.jobs.items() if not _waits_for(scenario, key, job)}
        until = Trigger(step=experiment.rounds * experiment.steps_in_a_round)
        jobs[job] = jobs[job].model_copy(update={"until": until})
        return scenario.model_copy(update={"jobs": jobs, "until": scenario.until if len(jobs) > 1 else None})


def _waits_for(scenario: Scenario, name: str, job: str) -> bool:
    after = scenario.jobs[name].after
    return after is not None and (after == job or _waits_for(scenario, after, job))

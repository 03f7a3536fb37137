"""The runs that `evaluation` makes, each chosen by what the earlier ones showed.

A value is a result if it changes when evaluation is disturbed, and stays when training is. Times, counts, learning
rates and training losses fail one test or the other. A value with few digits must pass them several times.
"""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import dataclass, field
from typing import Any

from distlab.checks.evaluation import chance, coarse
from distlab.checks.evaluation.comparing import Pair, has_value, is_near, pair_values
from distlab.checks.evaluation.settings import EvaluationSettings, Experiment
from distlab.checks.evaluation.shares import OTHER_SAMPLES, Shares
from distlab.checks.evaluation.timeline import Timeline, read_timelines
from distlab.checks.experiment_gpus import WITH_ALL_GPUS, may_want_more_gpus, with_gpus_for
from distlab.checks.one_rank import only_on_one_rank, why_not_one_rank
from distlab.history.file_lives import FOLDER_CHANGES
from distlab.history.runs import Run, Runs
from distlab.history.training.reading import read_trainees
from distlab.protocol.events import FileChanged
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import only_for

_CUT_AFTER, _LONGEST_UNCUT = 4, 16
_FEWEST_STEPS = 60
_MOST_DRAWS, _MOST_NOISES = 3, 3
_UNSTABLE = "it changes with training or from run to run, although the weights are fixed"
_TOO_FEW_DIGITS = "with so few digits it cannot be told from a time or other noise; if it is a result, print more"


class Wanted(Exception):
    """The experiment cannot go on without this run."""

    def __init__(self, name: str, scenario: Scenario) -> None:
        self.name, self.scenario = name, scenario


class NotCheckable(Exception):
    """Why, and what the user can do."""


@dataclass
class Mismatch:
    pair: Pair
    origin: coarse.Origin

    @property
    def ignores_other_ranks(self) -> bool:
        return self.origin != "all-ranks"


@dataclass
class Trial:
    """The comparison under one draw of the weights."""

    together: str
    alone: str
    """The names of its two runs."""
    agreeing: list[Pair] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    own: list[Pair] = field(default_factory=list)
    """Each rank publishes these for its own share."""
    skipped: list[tuple[Pair, str]] = field(default_factory=list)
    doubtful: list[Pair] = field(default_factory=list)
    """Other weights may show what these hide."""
    unsettled: list[tuple[Pair, Wanted]] = field(default_factory=list)
    """Each needs one more run. What the other values show stands without it."""

    @property
    def compared(self) -> list[Pair]:
        return [*(each.pair for each in self.mismatches), *self.agreeing]


class Experiments:
    def __init__(self, settings: EvaluationSettings, runs: Runs, job: str) -> None:
        self._settings, self._runs, self._job = settings, runs, job
        self.world = len(runs.main.history.rank_actors(job))
        self._cut_sizes = _sizes_to_cut(runs.main, job)
        self._suffix = self._suffix_alone = ""
        self._results: list[Pair] = []
        """Under the first weights, the only ones with which evaluation is disturbed."""

    def conclude(self) -> Trial:
        """Raises Wanted or NotCheckable."""
        if self._cut_sizes and not self._evaluates_when_cut():
            self._cut_sizes, self._suffix = [], "-uncut"
        trials = [self._trial(0, None)]
        with contextlib.suppress(NotCheckable):
            while trials[-1].doubtful and not trials[-1].mismatches and len(trials) < _MOST_DRAWS:
                trials.append(self._trial(len(trials), trials[-1]))
        trial = trials[-1] if trials[-1].mismatches else max(trials, key=lambda each: len(each.agreeing))
        trial.unsettled = [each for one in trials for each in one.unsettled]
        _drop_blind(trial, trials)
        return trial

    def _evaluates_when_cut(self) -> bool:
        name = self._run("all-ranks", 0, is_alone=False)
        return self._runs[name].has_succeeded and any(each.evaluations for each in self._timelines(name).values())

    def _run(self, role: str, draw: int, is_alone: bool = True, **changes: Any) -> str:
        name = f"evaluation-{role}{self._suffix}{f'-weights-{draw + 1}' if draw else ''}"
        name += self._suffix_alone * is_alone
        if name in self._runs:
            return name
        main, cut_after = self._runs.main, _CUT_AFTER if self._cut_sizes else 0
        experiment = Experiment(draw=draw, cut_sizes=self._cut_sizes, cut_after=cut_after, **changes)
        scenario = with_gpus_for(name, main.scenario, main, self._job)
        scenario = only_for(only_on_one_rank(scenario, self._job) if is_alone else scenario)
        checks = scenario.checks | {"evaluation": EvaluationSettings(experiment=experiment)}
        raise Wanted(name, self._with_enough_steps(scenario.model_copy(update={"checks": checks}), is_alone))

    def _with_enough_steps(self, scenario: Scenario, is_alone: bool) -> Scenario:
        """One rank takes more steps to get through the same data."""

        def later(until: Trigger | None) -> Trigger | None:
            if until is None or until.step is None:
                return until
            step = max(until.step, _FEWEST_STEPS) if self._cut_sizes else until.step * (self.world if is_alone else 1)
            return until.model_copy(update={"step": step})

        jobs = {name: job.model_copy(update={"until": later(job.until)}) for name, job in scenario.jobs.items()}
        return scenario.model_copy(update={"jobs": jobs, "until": later(scenario.until)})

    def _timelines(self, name: str) -> dict[int, Timeline]:
        return read_timelines(self._runs[name]).get(self._job, {})

    def _evaluating(self, name: str, how: str) -> dict[int, Timeline]:
        ranks = self._timelines(name)
        if any(each.evaluations for each in ranks.values()):
            return ranks
        if not self._runs[name].has_succeeded:
            raise NotCheckable(f"the job did not run {how}, so there is nothing to compare; see the run {name}")
        raise NotCheckable(f"the job evaluated no model {how}; let it run until it has evaluated")

    def _single(self, name: str) -> Timeline | None:
        return next(iter(self._timelines(name).values()), None)

    def _one_rank(self, draw: int) -> str:
        name = self._run("one-rank", draw)
        if why := why_not_one_rank(self._runs[name], self._job):
            raise NotCheckable(why)
        return name

    def _trial(self, draw: int, earlier: Trial | None) -> Trial:
        together = self._run("all-ranks", draw, is_alone=False)
        ranks = self._evaluating(together, "with its weights held fixed")
        has_evaluated = any(each.evaluations for each in self._timelines(self._one_rank(draw)).values())
        if not has_evaluated and may_want_more_gpus(self._runs.main, self._job):
            self._suffix_alone = WITH_ALL_GPUS
        trial = Trial(together, self._one_rank(draw))
        single, *more = self._evaluating(trial.alone, "on one rank").values()
        if more:
            raise NotCheckable("the job chooses its own number of ranks, so it could not be run on one")
        places = sorted({call.place for each in single.evaluations for call in each.calls})
        pairs = list(pair_values(self._settings, single, ranks, self.world))
        if earlier is None:
            results = self._results = self._results_among(pairs, places)
        else:
            results = [each for each in pairs if any(each.key == other.key for other in earlier.doubtful)]
        for pair in results:
            was_near = earlier and any(each.key == pair.key and not each.agrees for each in earlier.doubtful)
            if self._is_made_by_each_rank(pair):
                trial.skipped.append((pair, OTHER_SAMPLES))
            elif pair.agrees and pair.is_uncombined and draw == _MOST_DRAWS - 1:
                self._settle_hidden(pair, trial, draw)
            elif not pair.differs and self._agrees_as_each_ranks_own(pair, trial, draw):
                trial.own.append(pair)
            elif pair.agrees:
                trial.doubtful += [pair] if (pair.expected == 0 and not draw) or pair.may_agree_by_chance else []
                trial.agreeing += [pair] if pair.expected != 0 else []
            elif pair.is_on_every_rank and not pair.is_alike_on_all_ranks and not pair.fits_a_reduction:
                trial.own.append(pair)
            elif why := pair.why_incomparable:
                trial.skipped.append((pair, why))
            elif pair.differs or (was_near and not pair.could_be_a_tie):
                self._confirm(pair, trial, draw, places)
            else:
                trial.doubtful += [pair] if pair.may_agree_by_chance or not pair.could_be_a_tie else []
                trial.agreeing.append(pair)
        trial.mismatches = [each for each in trial.mismatches if not _is_excused(each, trial)]
        self._rule_out_chance(trial, places)
        return trial

    def _agrees_as_each_ranks_own(self, pair: Pair, trial: Trial, draw: int) -> bool:
        """A small share's accuracy is often the whole set's. Files could carry the others' shares, so a run decides."""
        is_coarse = pair.is_discrete or chance.in_units(pair.expected, pair.precision) < chance.MANY_UNITS
        if not (is_coarse and pair.is_on_every_rank and pair.is_made_apart):
            return False
        try:
            return self._origin(pair, draw) != "all-ranks"
        except Wanted as wanted:
            trial.unsettled.append((pair, wanted))
            return True

    def _rule_out_chance(self, trial: Trial, places: list[int]) -> None:
        """An agreement blames nobody, so only the most doubtful one is worth more runs."""
        wrong = sorted((each.pair for each in trial.mismatches), key=lambda each: each.precision)
        doubted = [each for each in trial.agreeing if not each.is_discrete]
        kept: list[Pair] = []
        dropped: list[Pair] = []
        for pair in (*wrong, *sorted(doubted, key=lambda each: each.precision)):
            firsts = [pair] if pair in self._results else [each for each in self._results if each.key == pair.key]
            enough = chance.MANY_UNITS if pair in wrong else chance.FEW_UNITS
            try:
                is_vouched_for = any(each.precision < pair.precision and pair.is_a_copy_of(each) for each in kept)
                if is_vouched_for or any(self._is_no_chance(each, enough, places) for each in firsts):
                    kept.append(pair)
                    continue
                trial.skipped.append((pair, _TOO_FEW_DIGITS))
            except Wanted as wanted:
                trial.unsettled.append((pair, wanted))
            dropped.append(pair)
        trial.mismatches = [each for each in trial.mismatches if each.pair not in dropped]
        trial.agreeing = [each for each in trial.agreeing if each not in dropped]
        trial.doubtful = [each for each in trial.doubtful if each not in dropped]

    def _is_no_chance(self, pair: Pair, enough_units: int, places: list[int]) -> bool:
        """Whether it moves in each run that disturbs evaluation, and comes back in each that does not."""
        for noise in range(_MOST_NOISES):
            if (moved := chance.units_moved(pair, self._disturbed(noise, places))) > chance.BEYOND_ROUNDING:
                break
        else:
            return False
        if (units := chance.spread(pair, moved)) >= enough_units:
            return True
        if not chance.recurs(pair, self._control(0, places)):
            return False
        for repeat in range(chance.repeats_for(units)):
            again = f"-repeat-{repeat // 2 + 1}"
            if repeat % 2:
                holds = chance.units_moved(pair, self._disturbed(noise, places, again)) > chance.BEYOND_ROUNDING
            else:
                holds = chance.recurs(pair, self._control(0, places, again))
            if not holds:
                return False
        return True

    def _disturbed(self, noise: int, places: list[int], again: str = "") -> Timeline | None:
        role = f"disturbed-{noise + 1}" if noise else "disturbed"
        return self._single(self._run(role + again, 0, disturbs="evaluation", noise=noise, evaluations=places))

    def _control(self, draw: int, places: list[int], again: str = "") -> Timeline | None:
        return self._single(self._run(f"control{again}", draw, disturbs="training", evaluations=places))

    def _settle_hidden(self, pair: Pair, trial: Trial, draw: int) -> None:
        """On a large set, a share's value is the whole's to a few digits. Files could carry the others' shares."""
        history = self._runs[trial.together].history
        writes = (
            each
            for each in history.of(FileChanged)
            if each.how not in FOLDER_CHANGES and "/__pycache__/" not in each.path
        )
        have_written = any(
            history.actor(each).rank not in (None, pair.publisher) and history.is_in_jobs_folders(each.path)
            for each in writes
        )
        if not have_written and (origin := self._origin(pair, draw)) != "all-ranks":
            trial.mismatches.append(Mismatch(pair, origin))
        else:
            trial.agreeing.append(pair)

    def _is_made_by_each_rank(self, pair: Pair) -> bool:
        """The lab's seed gives all ranks one set or one order, where an unseeded job has one for each."""
        if not pair.shares or not all(len(each.parts) > 1 for each in pair.shares):
            return False
        ranks = [each for each in read_timelines(self._runs.main)[self._job].values() if each.evaluations]
        if not all(each.is_copied for each in pair.shares):
            return any(_overlap_more(ranks, each) for each in pair.shares)
        sets = [{frozenset(each.samples) for each in timeline.evaluations} for timeline in ranks]
        return len(sets) > 1 and not set.intersection(*sets)

    def _results_among(self, pairs: list[Pair], places: list[int]) -> list[Pair]:
        results: set[Pair] = set()
        suspects = pairs
        for noise in range(_MOST_NOISES):
            if not suspects:
                break
            other = self._disturbed(noise, places)
            suspects = [each for each in suspects if other and _has_key(other, each)]
            suspects = [each for each in suspects if other and not chance.varies_before_evaluating(each, other)]
            results.update(each for each in suspects if other and not has_value(other, each.key, each.expected))
            # An accuracy can stay the same by chance.
            suspects = [each for each in suspects if each not in results and _could_be_an_accuracy(each)]
            if results:
                suspects = [each for each in suspects if not each.agrees and not each.why_incomparable]
                suspects = [each for each in suspects if self._stays_in_control(each, 0, places)]
        return [each for each in pairs if each in results]

    def _stays_in_control(self, pair: Pair, draw: int, places: list[int]) -> bool:
        control = self._control(draw, places)
        return control is not None and has_value(control, pair.key, pair.expected)

    def _confirm(self, pair: Pair, trial: Trial, draw: int, places: list[int]) -> None:
        if not self._stays_in_control(pair, draw, places):
            trial.skipped.append((pair, _UNSTABLE))
            return
        mismatch = Mismatch(pair, self._origin(pair, draw))
        if mismatch.ignores_other_ranks and pair.is_on_every_rank:
            trial.own.append(pair)
        else:
            trial.mismatches.append(mismatch)

    def _origin(self, pair: Pair, draw: int) -> coarse.Origin:
        if all(each.is_copied for each in pair.shares) or math.isnan(pair.actual) or pair.is_from_all_ranks:
            return "all-ranks"
        if not any(each.is_combined for each in pair.shares) and all(len(each.parts) == 1 for each in pair.shares):
            return "one-rank"
        disturbed: list[Pair] = []
        for noise in range(2 if pair.is_discrete else 1):
            role = f"others-disturbed-{noise + 1}" if noise else "others-disturbed"
            name = self._run(role, draw, is_alone=False, disturbs="other-ranks", noise=noise)
            own = self._timelines(name).get(pair.publisher)
            if own is None or not has_value(own, pair.together.value.key, pair.actual):
                return "all-ranks"
            disturbed += filter(None, [pair.found_in(self._timelines(name))])
            if not any(each.is_combined for each in pair.shares):
                break
        return coarse.origin_of_unmoved(pair, disturbed)


def _drop_blind(trial: Trial, trials: list[Trial]) -> None:
    """An agreement that a mistake would have given too, under every draw, is no pass."""
    for key in dict.fromkeys(each.key for each in trials[0].doubtful):
        draws = [[each for each in (*one.doubtful, *one.agreeing) if each.key == key] for one in trials]
        if why := coarse.why_blind(draws):
            trial.skipped[:0] = [(draws[0][0], why)]
            trial.agreeing = [each for each in trial.agreeing if each.key != key]


def _overlap_more(ranks: list[Timeline], shares: Shares) -> bool:
    """Whether the main run's ranks share more samples of that evaluation than the experiment's do."""
    identity = next(iter(shares.parts.values())).identity
    firsts = [next((x.samples for x in each.evaluations if x.identity == identity), []) for each in ranks]
    if [len(each) for each in firsts] != [len(each.samples) for each in shares.parts.values()]:
        return False
    seeded = {sample for each in shares.parts.values() for sample in each.samples}
    return len({sample for each in firsts for sample in each}) < 0.9 * len(seeded)


def _has_key(timeline: Timeline, pair: Pair) -> bool:
    return any(each.evaluations for each in timeline.series.get(pair.key, ()))


def _could_be_an_accuracy(pair: Pair) -> bool:
    """An epoch or a count of samples may be stored as a float."""
    are_whole = pair.expected.is_integer() and pair.actual.is_integer()
    return pair.is_discrete and (not are_whole or "%" in pair.alone.value.unit or 0 in (pair.expected, pair.actual))


def _is_excused(mismatch: Mismatch, trial: Trial) -> bool:
    pair = mismatch.pair
    if any(is_near(pair.expected, other.expected, pair.precision + other.precision) for other, _ in trial.skipped):
        return True  # It repeats a value of an earlier evaluation, which cannot be compared.
    if all(each.is_copied for each in pair.shares) and pair.expected.is_integer() and pair.expected > 1:
        return pair.actual == pair.expected * pair.world and pair.alone.value.unit != "%"  # A true count.
    reduced = [*trial.agreeing, *(each.pair for each in trial.mismatches if not each.ignores_other_ranks)]
    if mismatch.ignores_other_ranks and any(each.name == f"{pair.name} (2)" for each in reduced):
        return True  # As in "loss: 1.28 (1.47)", where a meter shows its last few values before the whole.
    # Rank 0 may show its own value, under its number, beside the right one.
    is_labelled = re.search(r"rank\W{0,2}\d", pair.together.value.line, re.IGNORECASE) or "rank" in pair.name.lower()
    has_twin = any(is_near(pair.expected, each.expected, pair.precision + each.precision) for each in trial.agreeing)
    return bool(mismatch.ignores_other_ranks and is_labelled and has_twin)


def _sizes_to_cut(main: Run, job: str) -> list[int]:
    """Those of the datasets whose training passes are long, and are not broken up by evaluations."""
    passes = [each for trainee in read_trainees(main) if trainee.actor.job == job for each in trainee.passes]
    trained = [each for each in passes if each.use == "training"]
    ending = main.history.ending(job)
    was_stopped = bool(ending and ending.was_stopped)
    evaluated = [each for each in passes if each.use == "evaluation"]
    if any(t.first_step < each.first_step < t.last_step for each in evaluated[:50] for t in trained[:50]):
        return []
    long = (each for each in trained if len(each.batch_ends) > _LONGEST_UNCUT or (was_stopped and not evaluated))
    sizes, world = {each.facts.size for each in long if each.facts.size}, len(main.history.rank_actors(job))
    # A set that is divided by hand is whole on one rank.
    kept = {each.facts.size for each in evaluated if each.facts.size}
    return sorted(size for size in sizes - kept if all(abs(size - each * world) >= world for each in kept))

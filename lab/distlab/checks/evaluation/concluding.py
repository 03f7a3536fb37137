"""Which runs the check `evaluation` still needs, and what it concludes from them."""

from __future__ import annotations

import glob
from typing import Any

from distlab.checks.base import Outcome
from distlab.checks.evaluation import reporting
from distlab.checks.evaluation.comparing import could_be_a_result
from distlab.checks.evaluation.experiments import Experiments, NotCheckable, Trial, Wanted
from distlab.checks.evaluation.reporting import listed, names_of
from distlab.checks.evaluation.settings import EvaluationSettings, is_named
from distlab.checks.evaluation.timeline import Timeline, read_timelines
from distlab.checks.evaluation.training_loss import note_on_training_loss
from distlab.history.result import Note, Reason
from distlab.history.runs import MissingEvidence, Run, Runs
from distlab.history.training.reading import read_trainees
from distlab.scenario.model.scenario import Scenario

_NO_EVALUATION = "the job evaluated no torch model; for a value that comes from elsewhere, use the check `metrics`"
_NO_RESULT = "no published value follows from the job's evaluation; print or log a result once the loop has ended"


def runs_wanted(settings: EvaluationSettings, runs: Runs) -> dict[str, Scenario]:
    try:
        trial, _ = compare(settings, runs)
    except Wanted as wanted:
        return {wanted.name: wanted.scenario}
    except (NotCheckable, MissingEvidence):
        return {}
    return {wanted.name: wanted.scenario for _, wanted in trial.unsettled[:1]}


def settings_found(settings: EvaluationSettings, runs: Runs) -> dict[str, Any]:
    try:
        trial, _ = compare(settings, runs)
    except (Wanted, NotCheckable, MissingEvidence):
        return {}
    names = [glob.escape(each) for each in names_of(trial.compared)]
    found = {"results": settings.results or names, "ignore": settings.ignore}
    return {key: list(value) for key, value in found.items() if value} if names else {}


def outcome_of(settings: EvaluationSettings, runs: Runs) -> Outcome:
    if runs.main.history.run.variant:
        return Outcome(nothing_to_check="this run is one that another is compared with")
    outcome = Outcome()
    for ranks in read_timelines(runs.main).values():
        outcome.notes += note_on_training_loss(runs.main.history, ranks)
    try:
        trial, world = compare(settings, runs)
    except Wanted as wanted:
        missing = f"the run {wanted.name}, which it compares with, is not there"
        raise MissingEvidence(Reason("variant-missing", missing)) from None
    except NotCheckable as why:
        outcome.nothing_to_check = str(why)
    else:
        _report(settings, runs, trial, world, outcome)
    return outcome


def compare(settings: EvaluationSettings, runs: Runs) -> tuple[Trial, int]:
    """The comparison, and the number of ranks. Raises Wanted or NotCheckable."""
    experiments = Experiments(settings, runs, _job_to_check(settings, runs.main))
    return experiments.conclude(), experiments.world


def _job_to_check(settings: EvaluationSettings, main: Run) -> str:
    if not main.has_succeeded:
        raise NotCheckable("the job failed, so its results were not compared")
    reasons = []
    for job, ranks in read_timelines(main).items():
        if (why := _why_not(settings, main, job, ranks)) is None:
            return job
        reasons.append(why)
    raise NotCheckable(reasons[0] if reasons else _NO_EVALUATION)


def _why_not(settings: EvaluationSettings, main: Run, job: str, ranks: dict[int, Timeline]) -> str | None:
    trainees = [each for each in read_trainees(main) if each.actor.job == job]
    if len(main.history.rank_actors(job)) < 2:
        return "the job has one rank, so there is nothing to compare; give it more"
    if main.scenario.jobs[job].independent or all(each.rank is None for each in trainees):
        return "the job's ranks are in no torch process group, so each has results of its own"
    if main.scenario.jobs[job].traits.has_open_ranks:
        return "the job chooses its own number of ranks, so it cannot be run on one"
    passes = [each for trainee in trainees for each in trainee.passes]
    ending = main.history.ending(job)
    has_evaluated = any(each.evaluations for each in ranks.values())
    if not has_evaluated and ending and ending.was_stopped:
        # With shorter passes it may get there.
        return None if any(each.facts.size for each in passes) else "the job was stopped before it evaluated a model"
    # Only an experiment sees the calls of a model that cannot be trained, such as a moving average.
    if any(each.use == "other" and each.is_finished and each.first_step for each in passes) and not has_evaluated:
        return None
    if not has_evaluated:
        return _NO_EVALUATION
    series = (each for timeline in ranks.values() for each in timeline.series.values())
    return None if any(could_be_a_result(each, bool(settings.results)) for each in series) else _no_result(settings)


def _report(settings: EvaluationSettings, runs: Runs, trial: Trial, world: int, outcome: Outcome) -> None:
    sources = reporting.reported_by_metrics(runs) if trial.mismatches else []
    for finding, pairs in reporting.findings_of(trial, runs):
        if any(reporting.is_in(pair, source) for pair in pairs for source in sources):
            outcome.notes.append(Note(kind="metric-cause", message=finding.message, job=finding.job))
            outcome.nothing_to_check = "the check `metrics` reports its wrong result already"
        else:
            outcome.findings.append(finding)
    for pair, wanted in trial.unsettled[:1]:
        missing = f"the run {wanted.name}, which it needs to compare {pair.name}, is not there"
        outcome.unknown.append(Reason("variant-missing", missing))
    if not (compared := trial.compared):
        outcome.nothing_to_check = None if trial.unsettled else _why_nothing(settings, trial, runs)
        return
    if absent := [name for name in settings.results if not any(is_named(each.name, name) for each in compared)]:
        outcome.unknown.append(Reason("nothing-compared", f"no result named {absent[0]} could be compared"))
    if skipped := [(pair, why) for pair, why in trial.skipped if pair.name not in names_of(compared)]:
        message = f"{listed(pair for pair, why in skipped if why == skipped[0][1])} could not be compared"
        outcome.notes.append(Note(kind="result-not-compared", message=f"{message}: {skipped[0][1]}"))
    if trial.agreeing:
        verb = "is" if len(names_of(trial.agreeing)) == 1 else "are"
        outcome.summary = f"with the same weights, {listed(trial.agreeing)} {verb} the same on one rank as on {world}"
    outcome.side_by_side = [reporting.side_by_side(trial, runs[trial.together].history, world)]


def _why_nothing(settings: EvaluationSettings, trial: Trial, runs: Runs) -> str:
    if trial.skipped:
        return f"{listed(pair for pair, _ in trial.skipped)} could not be compared: {trial.skipped[0][1]}"
    if trial.own:
        return f"each rank publishes its own {listed(trial.own)}; reduce a result over the ranks to have it compared"
    if failed := [name for name in (trial.together, trial.alone) if not runs[name].has_succeeded]:
        return f"the job did not run to its end with its weights held fixed; see the run {failed[0]}"
    return _no_result(settings)


def _no_result(settings: EvaluationSettings) -> str:
    return _NO_RESULT + ", and see that `checks.evaluation.ignore` does not cover it" * bool(settings.ignore)

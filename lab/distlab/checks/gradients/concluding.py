"""Which runs the check `gradients` still needs, and what it concludes from them."""

from __future__ import annotations

from distlab.base.words import counted
from distlab.checks.base import Outcome
from distlab.checks.gradients import wording
from distlab.checks.gradients.diagnosis import Cause, Diagnosis
from distlab.checks.gradients.experiments import Experiments, RunWanted
from distlab.checks.gradients.settings import Gradients
from distlab.checks.gradients.steps import Step
from distlab.checks.gradients.subject import NotComparable, Subject, subject_of
from distlab.checks.gradients.wording import Compared
from distlab.history.result import Reason
from distlab.history.runs import MissingEvidence, Runs
from distlab.scenario.model.scenario import Scenario

_SAME_WEIGHTS = 1e-5


def runs_wanted(settings: Gradients, runs: Runs) -> dict[str, Scenario]:
    try:
        if not settings.experiment:
            _conclude(runs)
    except RunWanted as wanted:
        return {wanted.name: wanted.scenario()}
    except (NotComparable, MissingEvidence):
        pass
    return {}


def outcome_of(settings: Gradients, runs: Runs) -> Outcome:
    if settings.experiment:
        return Outcome(nothing_to_check="this run is one of its experiments")
    try:
        return _conclude(runs)
    except RunWanted as wanted:
        reason = Reason("variant-missing", f"the run {wanted.name}, which it compares with, is not there")
        raise MissingEvidence(reason) from None
    except NotComparable as why:
        return Outcome(nothing_to_check=str(why))


def _conclude(runs: Runs) -> Outcome:
    subject = subject_of(runs.main)
    experiments = Experiments(subject, runs)
    try:
        compared = _compare(subject, experiments)
    except NotComparable:
        experiments.require_one_source()
        raise
    shown = next((each for each in compared if each.cause.is_a_fault), compared[0])
    outcome = Outcome(side_by_side=wording.table_of(shown, experiments.reference))
    if shown.cause.is_a_fault:
        outcome.findings.append(wording.finding_of(shown, runs.main.history, subject.job))
        return outcome
    notes = (wording.note_of(each, subject.job) for each in compared)
    outcome.notes = list({note.kind: note for note in notes if note}.values())
    but = {"rate": ", but for a factor that the learning rate makes up for", "sum": ", but for the summed loss"}
    outcome.summary = (
        f"the gradients on {shown.world} ranks are one process's on the same samples in "
        f"{counted(len(compared), 'step')}{but.get(shown.cause.kind, '')}"
    )
    return outcome


def _compare(subject: Subject, experiments: Experiments) -> list[Compared]:
    """Up to the first fault, or the first step that cannot be compared. Raises NotComparable if none could be."""
    of_ranks = experiments.ranks()
    for number, step in enumerate(of_ranks, 1):
        if step.unequal and subject.has_drifted:
            return [Compared(number, step, None, Cause("unaveraged", names=step.unequal))]
        if step.unequal:
            raise NotComparable(
                "the ranks step on gradients of their own, as in local SGD or with an optimizer that averages them "
                "itself, so there is no one gradient to compare"
            )
    compared: list[Compared] = []
    for number, (ranks, given) in enumerate(zip(of_ranks, experiments.one_process(), strict=False)):
        a_round_ago = compared[-experiments.steps_in_a_round :][0] if number >= experiments.steps_in_a_round else None
        try:
            one = _require_alike(ranks, given)
            if a_round_ago and len(ranks.first.losses) != len(a_round_ago.ranks.first.losses):
                break  # A pass has ended within the accumulation.
            if a_round_ago and a_round_ago.cause.factor != 1 and _has_factor(ranks, one, a_round_ago.cause.factor):
                cause = a_round_ago.cause
            else:
                cause = Diagnosis(experiments, number, ranks, one).cause()
        except NotComparable:
            if not a_round_ago:
                raise
            break
        compared.append(Compared(number + 1, ranks, one, cause))
        if cause.is_a_fault:
            break
    if not any(each.ranks.gradient.norm for each in compared):
        raise NotComparable("the gradients of the first steps were zero, so there was nothing to compare")
    return compared


def _require_alike(ranks: Step, given: Step) -> Step:
    """One process's step, under the ranks' names."""
    if not ranks.is_usable or not given.is_usable:
        raise NotComparable("the gradients of the first step are not finite, or the lab could not read them all")
    if (one := given.named_as(ranks)) is None:
        raise NotComparable("as one process the job trains other parameters than its ranks do")
    if one.weights.differing(ranks.weights, max(_SAME_WEIGHTS, ranks.tolerance / 30)):
        raise NotComparable(
            "one process starts from other weights than the ranks; draw them with torch.nn.init, or load them"
        )
    return one


def _has_factor(ranks: Step, one: Step, factor: float) -> bool:
    right = one.gradient.times(factor * ranks.clipped_to / one.clipped_to)
    return not ranks.gradient.differing(right, max(ranks.tolerance, one.tolerance))

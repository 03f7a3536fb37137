"""The `metrics` check: published values are what the scenario says they should be."""

from __future__ import annotations

from distlab.checks.metrics.constants import judge_constant
from distlab.checks.metrics.every_rank import judge_every_rank
from distlab.checks.metrics.functions import judge_function
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.single_process import judge_single_process
from distlab.checks.outcome import Outcome
from distlab.history.history import History
from distlab.scenario.model.scenario import Scenario

__all__ = ["check_metrics"]

_CLAIMS_SPELLED_OUT = 2
_NAMES_LISTED = 6


def check_metrics(scenario: Scenario, history: History) -> Outcome:
    outcome, claims = Outcome(), []
    for check in scenario.checks.metrics:
        judge = Judge(scenario, history, check)
        if right := _judge(judge):
            claims.append(f"{check.published.describe()} is {right}")
        outcome.findings += [each for each in judge.outcome.findings if each not in outcome.findings]
        outcome.absences += [each for each in judge.outcome.absences if each not in outcome.absences]
        outcome.notes += [each for each in judge.outcome.notes if each not in outcome.notes]
        outcome.unknown += [each for each in judge.outcome.unknown if each not in outcome.unknown]
        outcome.comparisons += judge.outcome.comparisons
    outcome.summary = _summarize(scenario, claims)
    return outcome


def _summarize(scenario: Scenario, claims: list[str]) -> str | None:
    """Spells a few claims out. Of many it names only the metrics, since the report plots each with its claim."""
    if len(claims) <= _CLAIMS_SPELLED_OUT:
        return "; ".join(claims) or None
    sources = [check.published for check in scenario.checks.metrics]
    names = list(dict.fromkeys(source.key or source.describe() for source in sources))
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return f"{len(claims)} comparisons held, for {', '.join(names[:_NAMES_LISTED])}{more}"


def _judge(judge: Judge) -> str | None:
    """Fills the judge's outcome, and returns the right answer in words."""
    check, equals = judge.check, judge.check.equals
    published = judge.load(check.published)
    if not judge.require(check.published, published):
        return None
    if equals.every_rank:
        return judge_every_rank(judge, published)
    if equals.single_process:
        return judge_single_process(judge, published[0])
    if equals.operand:
        return judge_function(judge, published[0], equals.operand)
    return judge_constant(judge, published[0])

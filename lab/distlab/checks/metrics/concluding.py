"""What the check `metrics` concludes from the published values."""

from __future__ import annotations

from typing import TypeVar

from distlab.checks.base import Outcome
from distlab.checks.metrics.constants import judge_constant
from distlab.checks.metrics.doubts import doubt_blanks, near_misses
from distlab.checks.metrics.every_rank import judge_every_rank
from distlab.checks.metrics.functions import judge_function
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.settings import MetricCheck, Metrics
from distlab.checks.metrics.single_process import judge_single_process
from distlab.history.result import Note
from distlab.history.runs import Runs

_CLAIMS_SPELLED_OUT = 2
_NAMES_LISTED = 6
_Item = TypeVar("_Item")


def outcome_of(settings: Metrics, runs: Runs) -> Outcome:
    outcome, claims = Outcome(), []
    for check in settings.root:
        judge = Judge(runs.main.scenario, runs.main.history, check)
        if right := _judge(judge, settings.root, runs):
            claims.append(f"{check.published.describe()} is {right}")
        doubt_blanks(judge)
        _weigh_near_misses(judge, settings.root, runs)
        outcome.findings += _new_ones(judge.outcome.findings, outcome.findings)
        outcome.absences += _new_ones(judge.outcome.absences, outcome.absences)
        outcome.notes += _new_ones(judge.outcome.notes, outcome.notes)
        outcome.unknown += _new_ones(judge.outcome.unknown, outcome.unknown)
        outcome.comparisons += judge.outcome.comparisons
    outcome.summary = _summarize(settings.root, claims)
    return outcome


def _new_ones(items: list[_Item], known: list[_Item]) -> list[_Item]:
    return [each for index, each in enumerate(items) if each not in known and each not in items[:index]]


def _weigh_near_misses(judge: Judge, checks: list[MetricCheck], runs: Runs) -> None:
    """Rows that `where` may have skipped by mistake are a note, unless the check would fail with them."""
    if not (skipped := near_misses(judge)):
        return
    lenient = Judge(judge.scenario, judge.history, judge.check, is_lenient=True)
    _judge(lenient, checks, runs)
    for text in skipped:
        if (wrong := lenient.outcome.findings) and not judge.outcome.findings:
            judge.doubt(f"{text}. With them, {wrong[0].message}")
        else:
            judge.outcome.notes.append(Note(kind="metric-near-miss", message=text, job=judge.job))


def _summarize(checks: list[MetricCheck], claims: list[str]) -> str | None:
    """Spells a few claims out. Of many it names only the metrics, since the report plots each with its claim."""
    if len(claims) <= _CLAIMS_SPELLED_OUT:
        return "; ".join(claims) or None
    sources = [check.published for check in checks]
    names = list(dict.fromkeys(source.key or source.describe() for source in sources))
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return f"{len(claims)} comparisons held, for {', '.join(names[:_NAMES_LISTED])}{more}"


def _judge(judge: Judge, checks: list[MetricCheck], runs: Runs) -> str | None:
    """Fills the judge's outcome, and returns the right answer in words."""
    check, equals = judge.check, judge.check.equals
    published = judge.load(check.published)
    if not judge.require(check.published, published):
        return None
    if equals.every_rank:
        return judge_every_rank(judge, published)
    if equals.single_process:
        return judge_single_process(judge, published[0], checks, runs)
    if equals.operand:
        return judge_function(judge, published[0], equals.operand)
    return judge_constant(judge, published[0])

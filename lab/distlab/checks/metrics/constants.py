"""`equals` with a number or with bounds."""

from __future__ import annotations

import math

from distlab.checks.metrics.arithmetic import agree, show
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.plots import Point
from distlab.checks.metrics.settings import MetricCheck
from distlab.checks.metrics.values import Series, Value


def judge_constant(judge: Judge, published: Series) -> str:
    equals = judge.check.equals
    terms = {"": equals.number, "at least ": equals.at_least, "at most ": equals.at_most}
    right = " and ".join(words + show(number) for words, number in terms.items() if number is not None)
    values = published.last() if judge.check.at else published.values
    missed = [(value, _missed(judge.check, value)) for value in values]
    limits = [number for number in terms.values() if number is not None]
    points = [
        Point(value, _nearest(limits, value) if limit is None else limit, limit is None) for value, limit in missed
    ]
    judge.plot(published, points, right)
    wrong = [(value, limit) for value, limit in missed if limit is not None]
    if wrong:
        value, limit = wrong[0]
        place = "" if value.step is None else f" at step {show(value.step)}"
        message = f"{judge.name(published)} is {show(value.number)}{place}, but should be {right}"
        fix = "Find why the job got there, or correct `equals`."
        if len(values) > 1:
            fix += " If only the final value matters, add `at: last`."
        finding = judge.finding([published], message, fix, value, limit)
        finding.evidence = [f"{len(wrong)} of {len(values)} values are out"] * (len(values) > 1)
        judge.add(finding, value, settled=False)
    return right


def _nearest(limits: list[float], value: Value) -> float:
    return min(limits, key=lambda limit: abs(limit - value.number))


def _missed(check: MetricCheck, value: Value) -> float | None:
    """The number or the bound that a value fails. Rounding in print excuses no bound."""
    equals, number = check.equals, value.number
    if equals.number is not None:
        return None if agree(check, number, equals.number, value.precision) else equals.number
    for bound, sign in ((equals.at_least, -1), (equals.at_most, 1)):
        if bound is not None and not (-math.inf < sign * (number - bound) <= 0 or agree(check, number, bound)):
            return bound
    return None

"""`equals` with a function of a source, or with another source."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from distlab.checks.metrics.arithmetic import FUNCTION_WORDS, apply, function_of, total_weight
from distlab.checks.metrics.doubts import origin
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.pairing import Pair
from distlab.checks.metrics.values import Series, Value, job_of, load, load_workers, recorded_names, was_stopped
from distlab.history.history import History
from distlab.history.result import Note
from distlab.scenario.model.sources import Source

_OTHER_METRICS_TRIED = 20


def judge_function(judge: Judge, published: Series, operand: Source) -> str:
    equals, function = judge.check.equals, function_of(judge.check)
    weights = equals.weight or equals.divided_by
    over = {"all": "ranks and steps"}.get(equals.axis, equals.axis)
    right = f"the {FUNCTION_WORDS[function]} over {over} of {operand.describe()}"
    if function == "source":
        right = operand.describe()
    elif equals.divided_by:
        right = f"the sum over {over} of {operand.describe()} divided by that of {equals.divided_by.describe()}"
    members = _members(judge, operand)
    if not _are_usable(judge, published, operand, members):
        return right
    if _is_itself(judge, published, operand, members):
        cure = "Compare it with each rank's own values, as `distlab.record` or a path with {rank} gives them"
        judge.doubt(f"{judge.name(published)} could only be compared with itself. {cure}")
    if weights and not _attach_weights(judge, published, members, weights):
        return right
    if function == "weighted_mean" and all(v.weight is None for series in members for v in series.values):
        message = f"{operand.describe()} has no weights, so its weighted mean is a plain one; record `weight=`"
        judge.outcome.notes.append(Note(kind="metric-unweighted", message=message, job=members[0].job))
    _take_holes_for_nan(judge, published, members, operand)
    pairing = judge.pair(published, members, operand.describe())
    if function in ("weighted_mean", "ratio"):
        weightless = [pair for pair in pairing.pairs if total_weight(pair.values) == 0]
        if weightless:
            pairing.pairs = [pair for pair in pairing.pairs if total_weight(pair.values) != 0]
            _report_weightless(judge, published, weightless[0])
    all_right = all(map(judge.is_right, pairing.pairs))
    judge.report(published, pairing, right, {} if all_right else _other_metrics(judge, published, members))
    compared = len(pairing.pairs)
    total = 1 if judge.check.at else len(published.values)
    return right + (f" ({compared} of {total} values)" if compared < total else f" ({total} values)" * (total > 1))


def _take_holes_for_nan(judge: Judge, published: Series, members: list[Series], operand: Source) -> None:
    """An empty cell in a column that is otherwise full is wrong if the ranks have a value for its step."""
    source = judge.check.published
    holes = {step for each in published.blanks for step in each.get("holes", ())} - {v.step for v in published.values}
    is_by_step = published.stepped and all(series.stepped for series in members)
    if holes and is_by_step and not (source.skip_nan or source.at or judge.check.at):
        blanks = replace(published, values=[Value(math.nan, step, is_blank=True) for step in sorted(holes)])
        pairs, function = judge.pair(blanks, members, operand.describe()).pairs, function_of(judge.check)
        owed = [pair.actual for pair in pairs if pair.place and math.isfinite(apply(function, pair.values))]
        published.values = sorted([*published.values, *owed], key=lambda value: value.step or 0)


def _is_itself(judge: Judge, published: Series, operand: Source, members: list[Series]) -> bool:
    equals, own = judge.check.equals, origin(judge.history, judge.check.published, published)
    is_one_value = (equals.axis == "ranks" and not equals.window) or all(len(each.values) == 1 for each in members)
    gives_it_back = is_one_value and function_of(judge.check) not in ("count", "ratio")
    return gives_it_back and all(origin(judge.history, operand, each) == own for each in members)


def _members(judge: Judge, source: Source) -> list[Series]:
    members = judge.load(source)
    if judge.check.reads_each_rank(source):
        workers = load_workers(judge.history, source, job_of(judge.scenario, source))
        if workers:
            return [series for series in members if series.values] + workers
        staying = [s for s in members if not (s.only_nan or _left_for_good(judge.history, s, members))]
        return staying or members
    return members


def _left_for_good(history: History, series: Series, members: list[Series]) -> bool:
    """Whether a job went on without this rank, so that only the steps it reached still concern it."""
    latest = max((attempt for member in members for attempt in member.attempts), default=0)
    if series.stepped or latest in series.attempts:
        return False
    lives = [(history.roster.actor(process.id), process) for process in history.roster.principals(series.job)]
    resumed = [process.started for actor, process in lives if actor.attempt == latest]
    return all(process.ended <= max(resumed, default=0) for actor, process in lives if actor.rank == series.rank)


def _are_usable(judge: Judge, published: Series, operand: Source, members: list[Series]) -> bool:
    if judge.check.equals.form == "count":
        # Nothing is a fair count, as long as the source itself is there.
        if any(series.values for series in members):
            members = [series for series in members if series.status not in ("ok", "missing", "empty")]
        elif judge.check.equals.axis != "ranks":
            members = [series for series in members if series.status != "ok"]
    return judge.require(operand, members, published)


def _attach_weights(judge: Judge, published: Series, members: list[Series], source: Source) -> bool:
    all_weights = _members(judge, source)
    if not judge.require(source, all_weights, published):
        return False
    by_name = {series.name: series for series in all_weights}
    for series in members:
        weights = by_name.get(series.name, all_weights[0] if len(all_weights) == 1 else None)
        if weights and was_stopped(judge.history, series.job):
            _drop_unpaired_end(series, weights)
        weighted = _weigh(series, weights) if weights else None
        if weighted is None:
            message = f"{judge.name(published)} cannot be checked: {source.describe()} is cut short or out of step"
            fix = "Give each value one weight, with the same step."
            judge.outcome.absences.append(judge.finding([published], f"{message} for {series.name}", fix))
            return False
        series.values = weighted
    return True


def _drop_unpaired_end(series: Series, weights: Series) -> None:
    """A job may be stopped between a value and its weight."""
    if series.stepped and weights.stepped:
        end = weights.values[-1].step or 0
        series.values = [value for value in series.values if (value.step or 0) <= end] or series.values
    elif len(weights.values) > 1 and (count := min(len(series.values), len(weights.values))):
        series.values, weights.values = series.values[:count], weights.values[:count]


def _weigh(series: Series, weights: Series) -> list[Value] | None:
    """A value's weight is the one at its step, or at its position, or the only one."""
    if series.stepped and weights.stepped:
        waiting = defaultdict(list)
        for weight in weights.values:
            waiting[weight.step].append(weight.number)
        try:
            return [replace(value, weight=waiting[value.step].pop(0)) for value in series.values]
        except IndexError:
            return None
    found = weights.values * len(series.values) if len(weights.values) == 1 else weights.values
    if len(found) != len(series.values):
        return None
    return [replace(value, weight=weight.number) for value, weight in zip(series.values, found, strict=True)]


def _report_weightless(judge: Judge, published: Series, pair: Pair) -> None:
    place = f" {pair.place}" if pair.place else ""
    message = f"{judge.name(published)} has no right value{place}: the weights add up to zero"
    fix = "Publish nothing while there is nothing to divide by."
    judge.add(judge.finding([published], message, fix, pair.actual), pair.actual, settled=bool(pair.place))


def _other_metrics(judge: Judge, published: Series, members: list[Series]) -> dict[str, list[Pair]]:
    """The same pairs for the other recorded metrics, in case keys were mixed up."""
    sources = [source.target for source in judge.check.sources() if source.kind == "recorded"]
    ranks = [series.rank for series in members if series.rank is not None]
    others = {}
    for name in [name for name in recorded_names(judge.history) if name not in sources][:_OTHER_METRICS_TRIED]:
        twins = load(judge.history, Source(recorded=name), members[0].job, ranks) if ranks else []
        if any(series.values for series in twins):
            others[name] = judge.pair(published, twins, name).pairs
    return others

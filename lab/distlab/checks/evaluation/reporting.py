"""Puts a comparison into words."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from distlab.base.words import counted
from distlab.checks.evaluation.causes import Cause, cause_of
from distlab.checks.evaluation.comparing import Pair
from distlab.checks.evaluation.experiments import Trial
from distlab.checks.metrics.arithmetic import show
from distlab.checks.metrics.check import MetricsCheck
from distlab.checks.metrics.settings import Metrics
from distlab.history.history import History
from distlab.history.result import Finding, SideBySide, SideBySideRow
from distlab.history.runs import Runs
from distlab.scenario.model.sources import Source

_NAMES_LISTED, _MOST_SHOWN, _MOST_ROWS = 4, 6, 40
_LONGEST_LINE = 240


def names_of(pairs: Iterable[Pair]) -> list[str]:
    return list(dict.fromkeys(each.name for each in pairs))


def listed(pairs: Iterable[Pair]) -> str:
    *names, last = names_of(pairs)
    if len(names) >= _NAMES_LISTED:
        names, last = names[:_NAMES_LISTED], f"{len(names) + 1 - _NAMES_LISTED} more"
    return f"{', '.join(names)} and {last}" if names else last


def _place(pair: Pair, history: History) -> str:
    value = pair.together.value
    if value.key.source == "output":
        return "the output"
    return history.shorten(value.path) if value.path else "a file" if value.key.source.islower() else value.key.source


def _describe(pair: Pair, history: History) -> str:
    values = f"{show(pair.actual)} on {pair.world} ranks and {show(pair.expected)} on one"
    values += ", the same to these digits" if pair.agrees else ""
    return f"{pair.name} in {_place(pair, history)} is {values}"


def findings_of(trial: Trial, runs: Runs) -> list[tuple[Finding, list[Pair]]]:
    """One for each cause, with the results that it spoils."""
    history = runs[trial.together].history
    by_cause: dict[str, list[tuple[Pair, Cause]]] = defaultdict(list)
    named: list[tuple[Pair, Cause]] = []
    # The value with the most digits shows its cause best, and speaks for its copies in other places.
    for mismatch in sorted(trial.mismatches, key=lambda each: each.pair.precision):
        own = mismatch.pair
        cause = next((cause for other, cause in named if own.is_a_copy_of(other)), None)
        named.append((own, cause or cause_of(mismatch, trial.mismatches, history)))
    order = [each.pair for each in trial.mismatches]
    for pair, cause in sorted(named, key=lambda each: order.index(each[0])):
        by_cause[cause.what].append((pair, cause))
    if len(by_cause) > 1 and "unexplained" in by_cause:
        # Such as a perplexity, which follows from a loss.
        followers = by_cause.pop("unexplained")
        next(iter(by_cause.values())).extend(followers)
    return [(_finding(each, trial, history), [pair for pair, _ in each]) for each in by_cause.values()]


def _where_in_line(pair: Pair) -> list[str]:
    """For a number with no words of its own, whose name is in no log."""
    line, found = pair.together.value.line.strip(), re.fullmatch(r"(.+) \((\d+)\)|number (\d+)", pair.name)
    if not (line and found):
        return []
    place = f'number {found[2]} after "{found[1]}"' if found[1] else "counted from the left"
    return [f'"{pair.name}" is {place} in the line: {line[:_LONGEST_LINE]}']


def _finding(spoiled: list[tuple[Pair, Cause]], trial: Trial, history: History) -> Finding:
    (pair, cause), *others = spoiled
    actor, value = pair.ranks[pair.publisher].actor, pair.together.value
    shown = [pair]
    for other, _ in others:
        shown += [] if any(other.is_a_copy_of(each) or each.is_a_copy_of(other) for each in shown) else [other]
    evidence = _where_in_line(pair) + [f"also: {_describe(each, history)}" for each in shown[1:_MOST_SHOWN]]
    evidence.append("these values come from fixed weights that the lab drew, not from the trained ones")
    return Finding(
        kind="metric-mismatch",
        message=f"with the same weights, {_describe(pair, history)}; {cause.words}",
        job=actor.job,
        ranks=[pair.publisher],
        nodes=[actor.node],
        path=history.shorten(value.path) if value.path else None,
        expected=pair.expected,
        actual=pair.actual if math.isfinite(pair.actual) else None,
        source=history.source(pair.together.stack),
        evidence=evidence,
        fix=cause.fix,
        what=[cause.what],
        runs=[trial.together],
    )


def reported_by_metrics(runs: Runs) -> list[Source]:
    """The sources in which the check `metrics` has found a wrong value."""
    check = MetricsCheck()
    if not isinstance(settings := check.settings_in(runs.main.scenario), Metrics):
        return []
    messages = [each.message for each in check.judge(settings, runs).findings]
    sources = (each.published for each in settings.root)
    return [each for each in sources if any(each.describe(each.rank or 0) in message for message in messages)]


def is_in(pair: Pair, source: Source) -> bool:
    if source.output is not None:
        return bool(re.search(source.output, pair.together.value.line))
    return (source.key or source.target).replace("/", ".") == pair.name.replace("/", ".")


def side_by_side(trial: Trial, history: History, world: int) -> SideBySide:
    rows: dict[object, SideBySideRow] = {}
    wrong = [each.pair for each in trial.mismatches]
    for pair in trial.compared:
        label, cells = f"{pair.name} in {_place(pair, history)}", [show(pair.expected), show(pair.actual)]
        rows.setdefault((label, *cells), SideBySideRow(label=label, cells=cells, differs=pair in wrong))
    shares = next((pair.shares[-1] for pair in trial.compared if pair.shares), None)
    table = list(rows.values())[:_MOST_ROWS]
    if shares:
        cells = [f"{shares.size:,}", " + ".join(f"{each:,}" for each in shares.sizes)]
        table.append(SideBySideRow(label="samples", cells=cells, differs=bool(shares.repeated or shares.dropped)))
    return SideBySide(
        title="Results with the same weights",
        columns=["one rank", counted(world, "rank")],
        runs=[trial.alone, trial.together],
        rows=table,
    )

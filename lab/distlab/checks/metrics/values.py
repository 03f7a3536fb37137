"""What each rank holds for a source, taken from the history."""

from __future__ import annotations

import difflib
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from distlab.checks.metrics.settings import MetricCheck
from distlab.history.history import History
from distlab.history.recorded_values import recorded_by, was_restarted
from distlab.history.roster import Actor
from distlab.protocol.events import Reading, Recorded, Stack
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.model.sources import Source


@dataclass(frozen=True, slots=True)
class Value:
    number: float
    step: float | None = None
    weight: float | None = None
    """For `divided_by`, the value's share of the divisor."""
    precision: float = 0.0
    """Half a unit of the last printed digit."""
    group: str | None = None
    attempt: int | None = None
    time: float | None = None
    stack: Stack | None = None
    is_blank: bool = False
    """It is an empty cell, taken for NaN."""


@dataclass(eq=False)
class Series:
    """The values of one rank, or of a worker that has no rank."""

    job: str
    rank: int | None
    node: str | None
    name: str
    values: list[Value] = field(default_factory=list)
    status: str = "ok"
    detail: str = ""
    path: str | None = None
    attempts: frozenset[int] = frozenset()
    """The attempts in which the rank took part."""
    only_nan: bool = False
    """`skip_nan` left nothing of it."""
    blanks: list[dict[str, Any]] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)

    @property
    def stepped(self) -> bool:
        return bool(self.values) and all(value.step is not None for value in self.values)

    def last(self) -> list[Value]:
        """The last value, with any others of its step."""
        final = self.values[-1].step if self.stepped else None
        return self.values[-1:] if final is None else [each for each in self.values if each.step == final]


def job_of(scenario: Scenario, source: Source) -> str:
    return source.job or scenario.main_job


def ranks_to_read(history: History, check: MetricCheck, source: Source, job: str) -> list[int]:
    return (check.reads_each_rank(source) and sorted(history.rank_actors(job))) or [source.rank or 0]


def has_failed(history: History, job: str) -> bool:
    ending = history.ending(job)
    return ending is not None and not ending.has_succeeded


def was_stopped(history: History, job: str) -> bool:
    """Whether the lab ended a job on purpose, at a moment that the job did not choose."""
    ending = history.ending(job)
    return ending is not None and ending.was_stopped


def load(
    history: History, source: Source, job: str, ranks: list[int], run: str = "main", is_lenient: bool = False
) -> list[Series]:
    """One series per rank, in the order of its steps if it has them. A lenient `where` ignores case and spaces."""
    attempts: dict[int | None, set[int]] = defaultdict(set)
    for process in history.roster.principals(job):
        actor = history.roster.actor(process.id)
        attempts[actor.rank].add(actor.attempt)
    nodes = history.rank_nodes(job)
    all_series = [
        Series(job, rank, nodes.get(rank), f"rank {rank}", attempts=frozenset(attempts[rank])) for rank in ranks
    ]
    if source.kind == "recorded" and run == "main":
        _fill_recorded(history, source, all_series)
    else:
        identity = source.identity
        readings = {r.rank: r for r in history.of(Reading) if (r.source, r.job, r.run) == (identity, job, run)}
        for rank, series in zip(ranks, all_series, strict=True):
            _fill_read(series, readings.get(rank), run == "main" and was_restarted(history, job), is_lenient)
    for series in all_series:
        _tidy(history, source, series)
    return all_series


def load_workers(history: History, source: Source, job: str) -> list[Series]:
    """What workers without a rank, such as Ray tasks, recorded."""
    workers: dict[str, Series] = {}
    for actor, event in recorded_by(history, source.target, job) if source.kind == "recorded" else ():
        if actor.worker:
            series = workers.setdefault(actor.worker, Series(job, None, actor.node, str(actor)))
            series.values.append(_recorded_value(actor, event))
    for series in workers.values():
        _tidy(history, source, series)
    return list(workers.values())


def recorded_names(history: History) -> list[str]:
    return list(dict.fromkeys(event.name for event in history.of(Recorded)))


def _recorded_value(actor: Actor, event: Recorded) -> Value:
    return Value(event.value, event.step, event.weight, 0.0, None, actor.attempt, event.time, event.stack)


def _fill_recorded(history: History, source: Source, all_series: list[Series]) -> None:
    by_rank = {series.rank: series for series in all_series}
    for actor, event in recorded_by(history, source.target, all_series[0].job):
        if actor.rank in by_rank:
            by_rank[actor.rank].values.append(_recorded_value(actor, event))
    for series in all_series:
        if not series.values:
            others = [name for name in recorded_names(history) if name != source.target]
            nearest = ", ".join(difflib.get_close_matches(source.target, others, 3))
            series.status = "missing"
            series.detail = f"distlab.record was never called with {source.target!r}"
            series.detail += f" (the nearest: {nearest})" if nearest else ""


def _fill_read(series: Series, reading: Reading | None, restarted: bool, is_lenient: bool) -> None:
    if reading is None:
        series.status, series.detail = "unread", "the run ended before it was read"
        return
    series.status, series.detail, series.path = reading.status, reading.detail, reading.path
    series.blanks, series.near_misses = reading.blanks, reading.near_misses
    series.values = [
        Value(each["value"], each.get("step"), None, each.get("precision", 0.0), each.get("group"))
        for each in (is_lenient and reading.lenient_samples) or reading.samples
    ]
    if restarted and series.stepped:
        series.values = list({value.step: value for value in series.values}.values())


def _tidy(history: History, source: Source, series: Series) -> None:
    interrupted = was_stopped(history, series.job) or len(series.attempts) > 1
    if series.status == "cut-short" and series.values and interrupted:
        series.status = "ok"
    if source.skip_nan and series.values:
        series.values = [value for value in series.values if not math.isnan(value.number)]
        series.only_nan = not series.values
    if series.stepped:
        series.values.sort(key=lambda value: value.step or 0)
    elif any(value.step is not None for value in series.values):
        series.values = [replace(value, step=None) for value in series.values]
    if source.at == "last":
        series.values = last_of_each_group(series.values)


def last_of_each_group(values: list[Value]) -> list[Value]:
    return list({value.group: value for value in values}.values())

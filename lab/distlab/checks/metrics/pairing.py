"""Pairs each published value with the raw values that it should be made of."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

from distlab.base.words import counted
from distlab.checks.metrics.arithmetic import agree, apply, function_of, rounding, show
from distlab.checks.metrics.settings import MetricCheck
from distlab.checks.metrics.values import Series, Value, last_of_each_group

Parts = dict[Series, list[Value]]
_ENOUGH_STEPS = 10
_EARLIER_ENDS_TRIED = 2000


@dataclass
class Pair:
    actual: Value
    parts: Parts
    place: str = ""
    """Such as "at step 3". Without one, the value stands for the whole run."""

    @property
    def values(self) -> list[Value]:
        return [value for values in self.parts.values() for value in values]

    def gives(self, check: MetricCheck, number: float) -> bool:
        """Whether the published value is this number, which was worked out from the raw ones."""
        values = self.values
        return agree(check, self.actual.number, number, rounding(function_of(check), self.actual, values), values)

    def is_right(self, check: MetricCheck) -> bool:
        return self.gives(check, apply(function_of(check), self.values))


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    shortfall: str | None = None
    """Why the two sides do not line up, as the end of a sentence about the published value."""
    doubt: str | None = None
    """Likewise, why the pairs are too few to say that the sides agree."""


@dataclass
class Pairer:
    check: MetricCheck
    subject: str
    """What the raw values are called in a message."""
    stopped: bool = False
    """The lab ended a job at a moment of its own, so either side may have got a little further."""
    restarted: bool = False

    def pair(self, published: Series, members: list[Series]) -> Pairing:
        equals = self.check.equals
        actuals = published.last() if self.check.at else published.values
        if equals.operand and equals.form != "source" and equals.axis != "ranks":
            pick = last_of_each_group if equals.axis == "trials" else list
            parts = {series: pick(series.values) for series in members}
            return Pairing([Pair(actual, parts) for actual in actuals])
        members = [self._windowed(series) for series in members if series.values]
        raw_stepped = all(series.stepped for series in members)
        if published.stepped and raw_stepped:
            by_step = self._by_step(published, members)
            if not self.check.at:
                return by_step
            last = [pair for pair in by_step.pairs if pair.actual.step == actuals[-1].step]
            if self.stopped and not last:
                last = by_step.pairs[-1:]
            if last and not by_step.shortfall:
                return Pairing(last)
        if self.check.at:
            return self._at_the_end(published, members, whole=False)
        if len(actuals) == 1 and equals.operand:
            # A lone value sums up the run: its last step, or else everything that the ranks have.
            # Only recorded values can be told from those of an earlier attempt.
            mixed = self.restarted and equals.operand.kind != "recorded"
            whole = not (raw_stepped or equals.window or mixed)
            return self._at_the_end(published, members, whole)
        return self._by_position(published, members)

    def _at_the_end(self, published: Series, members: list[Series], whole: bool) -> Pairing:
        last = Pair(published.values[-1], {s: s.values if whole else s.last() for s in members})
        earlier = self._earlier_ends(published, members, whole) if self.stopped and members else ()
        return Pairing([next((each for each in chain([last], earlier) if each.is_right(self.check)), last)])

    def _earlier_ends(self, published: Series, members: list[Series], whole: bool) -> Iterator[Pair]:
        """A job that was stopped may have gone on since it last published, and its ranks not equally far."""
        tables: dict[Series, dict[float, list[Value]]] = {
            s: _group_by_step(s) if s.stepped else {n: [v] for n, v in enumerate(s.values)} for s in members
        }
        ends = sorted(set.intersection(*(set(table) for table in tables.values())), reverse=True)
        for end in ends[:_EARLIER_ENDS_TRIED]:
            parts = {s: s.values[: int(end) + 1] if whole else table[end] for s, table in tables.items()}
            yield Pair(published.values[-1], parts)
        if len(published.values) > 1:
            yield from self._by_position(published, members).pairs[-1:]

    def _windowed(self, series: Series) -> Series:
        size = self.check.equals.window
        if not size:
            return series
        function, values = function_of(self.check), []
        for end, value in enumerate(series.values, 1):
            window = series.values[max(0, end - size) : end]
            weights = [1.0 if each.weight is None else each.weight for each in window]
            number = apply("weighted_mean" if function == "weighted_mean" else "mean", window)
            values.append(replace(value, number=number, weight=sum(weights) / len(weights)))
        return replace(series, values=values)

    def _by_step(self, published: Series, members: list[Series]) -> Pairing:
        actuals = _group_by_step(published)
        tables = {series: _group_by_step(series) for series in members}
        raw_steps = sorted({step for table in tables.values() for step in table})
        shared = sorted(actuals.keys() & set(raw_steps))
        spans = f"{_span(list(actuals))}, but {self.subject} has {_span(raw_steps)}"
        if not shared:
            return Pairing(shortfall=f"has no step to compare: it has {spans}")
        pairing = self._line_up(actuals, tables, shared, "step")
        pairing.doubt = self._too_few(list(actuals), raw_steps, shared)
        if not (pairing.shortfall or self.stopped or self.check.equals.gaps):
            if list(actuals) == raw_steps[:1] != raw_steps and not self.check.at:
                # So it is with `step % 100 == 0` in a short run, and with a logger that lost the rest.
                pairing.doubt = f"may be cut short or only seldom logged: it has {spans}. Log more often, or run longer"
            elif _ends_early(list(actuals), raw_steps):
                pairing.shortfall = f"is cut short: it has {spans}"
            elif _ends_early(raw_steps, list(actuals)):
                pairing.shortfall = f"goes on after {self.subject} is cut short: it has {spans}"
        return pairing

    def _too_few(self, own: list[float], raw: list[float], shared: list[float]) -> str | None:
        """One side may log less often than the other, but most of its steps must then be the other's too."""
        if self.stopped or self.check.equals.gaps:
            end = min(own[-1], raw[-1])
            own, raw = ([step for step in steps if step <= end] for steps in (own, raw))
        is_by_chance = len(shared) < _ENOUGH_STEPS and len(shared) * 2 < min(len(own), len(raw))
        if self.check.at or not (is_by_chance or len(shared) == 1 < len(own) - 1):
            return None
        return (
            f"shares only {len(shared)} of its {len(own)} steps with {self.subject}: it has {_first(own)}, "
            f"against {_first(raw)}. Give both sides the same steps, or say `at: last`"
        )

    def _by_position(self, published: Series, members: list[Series]) -> Pairing:
        def numbered(series: Series) -> dict[float, list[Value]]:
            rows = list(_group_by_step(series).values()) if series.stepped else [[v] for v in series.values]
            # A log keeps the values of earlier attempts, so after a restart the ends line up.
            first = len(published.values) - len(rows) + 1 if self.restarted else 1
            return dict(enumerate(rows, first))

        actuals, tables = numbered(published), {series: numbered(series) for series in members}
        raw_count = max(map(len, tables.values()))
        if len(actuals) != raw_count and not (self.stopped or self.restarted):
            counts = f"it has {counted(len(actuals), 'value')}, but {self.subject} has {raw_count}"
            return Pairing(shortfall=f"is {'cut short' if len(actuals) < raw_count else 'too long'}: {counts}")
        shared = [place for place in actuals if any(place in table for table in tables.values())]
        return self._line_up(actuals, tables, shared, "position")

    def _line_up(
        self,
        actuals: dict[float, list[Value]],
        tables: dict[Series, dict[float, list[Value]]],
        shared: list[float],
        unit: str,
    ) -> Pairing:
        equals, pairing = self.check.equals, Pairing()
        skips_nan = equals.operand is not None and equals.operand.skip_nan
        gaps = equals.gaps or ("skip" if equals.form == "count" or skips_nan else "fail")
        steps = {series: list(table) for series, table in tables.items()}
        latest = max((attempt for series in tables for attempt in series.attempts), default=0)
        for step in shared:
            parts = {series: table[step] for series, table in tables.items() if step in table}
            # Only the ranks of the attempt that made a step owe a value for it.
            attempts = {latest if v.attempt is None else v.attempt for vs in parts.values() for v in vs}
            lacking = [series for series in tables if series not in parts and series.attempts & attempts]
            if gaps == "carry":
                for series in lacking:
                    if index := bisect_right(steps[series], step):
                        parts[series] = tables[series][steps[series][index - 1]]
            elif gaps == "fail" and lacking:
                if not (self.stopped and pairing.pairs and all(steps[s][-1] < step for s in lacking)):
                    names = ", ".join(series.name for series in lacking)
                    missing = f"{self.subject} is missing there for {names}"
                    pairing.shortfall = pairing.shortfall or f"cannot be checked at {unit} {show(step)}: {missing}"
                continue
            repeats = len(actuals[step])
            in_turn = repeats > 1 and all(len(values) == repeats for values in parts.values())
            for index, actual in enumerate(actuals[step]):
                own = {series: [values[index]] for series, values in parts.items()} if in_turn else parts
                pairing.pairs.append(Pair(actual, own, f"at {unit} {show(step)}"))
        return pairing


def _group_by_step(series: Series) -> dict[float, list[Value]]:
    groups = defaultdict(list)
    for value in series.values:
        groups[value.step or 0].append(value)
    return dict(groups)


def _ends_early(own: list[float], other: list[float]) -> bool:
    """Whether a series, at its own pace of logging, should have had another step."""
    pace = max((b - a for a, b in pairwise(own)), default=max(own[0] - other[0], 0) + 1)
    return other[-1] >= own[-1] + pace


def _first(steps: list[float]) -> str:
    return ", ".join(map(show, steps[:3])) + " and so on" * (len(steps) > 3)


def _span(steps: list[float]) -> str:
    return f"step {show(steps[0])}" if len(steps) == 1 else f"steps {show(steps[0])} to {show(steps[-1])}"

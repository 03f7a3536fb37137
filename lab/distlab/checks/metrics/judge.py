"""What every form of `equals` shares: loading the two sides, and wording what is wrong."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from distlab.base.paths import is_within
from distlab.checks.base import Outcome
from distlab.checks.metrics.arithmetic import apply, function_of, show
from distlab.checks.metrics.formulas import USUAL_FIX, matching_formula
from distlab.checks.metrics.pairing import Pair, Pairer, Pairing
from distlab.checks.metrics.plots import Point, comparison, finite
from distlab.checks.metrics.settings import MetricCheck
from distlab.checks.metrics.values import Series, Value, has_failed, job_of, load, ranks_to_read, was_stopped
from distlab.history.history import History
from distlab.history.recorded_values import was_restarted
from distlab.history.result import Finding, Reason
from distlab.protocol.events import FileChanged
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.model.sources import Source

_STATUS_WORDS = {"missing": "missing", "empty": "empty", "cut-short": "cut short", "unreadable": "unreadable"}
_STATUS_FIXES = {
    "missing": "Publish it from that rank, or correct the source's path, key, `rank` or `job`.",
    "empty": "Write the value, and flush or close the file or the logger before the rank exits.",
    "cut-short": "Flush or close the file or the logger before the rank exits, and let one rank write it.",
    "unreadable": "Publish a plain number there, or narrow the source to one.",
}
_LINES_OF_EVIDENCE = 16


@dataclass
class Judge:
    """Judges one metric check."""

    scenario: Scenario
    history: History
    check: MetricCheck
    outcome: Outcome = field(default_factory=Outcome)
    is_lenient: bool = False
    """It lets in the rows that `where` refuses only for their case or spaces."""

    @property
    def job(self) -> str:
        return job_of(self.scenario, self.check.published)

    @property
    def _jobs(self) -> set[str]:
        return {job_of(self.scenario, source) for source in self.check.sources()}

    def load(self, source: Source) -> list[Series]:
        job = job_of(self.scenario, source)
        ranks = ranks_to_read(self.history, self.check, source, job)
        return load(self.history, source, job, ranks, is_lenient=self.is_lenient)

    def pair(self, published: Series, members: list[Series], subject: str) -> Pairing:
        stopped = any(was_stopped(self.history, job) for job in self._jobs)
        restarted = any(was_restarted(self.history, job) for job in self._jobs)
        return Pairer(self.check, subject, stopped, restarted).pair(published, members)

    def is_right(self, pair: Pair) -> bool:
        return pair.is_right(self.check)

    def are_alike(self, series: Series, other: Series) -> bool:
        pairing = self.pair(series, [other], other.name)
        return not pairing.shortfall and all(map(self.is_right, pairing.pairs))

    def plot(self, published: Series, points: list[Point], right: str) -> None:
        if points:
            label = f"{self.check.published.describe(published.rank)}, against {right}"
            self.outcome.comparisons.append(comparison(label, points))

    def plot_pairs(self, published: Series, pairing: Pairing, right: str) -> None:
        function = function_of(self.check)
        points = [Point(pair.actual, apply(function, pair.values), self.is_right(pair)) for pair in pairing.pairs]
        self.plot(published, points, right)

    def doubt(self, text: str) -> None:
        self.outcome.unknown.append(Reason("nothing-compared", text))

    def heed_doubt(self, published: Series, pairing: Pairing) -> None:
        if pairing.doubt:
            self.doubt(f"{self.name(published)} {pairing.doubt}")

    def name(self, published: Series) -> str:
        return f"{self.check.published.describe(published.rank)}, from {_who(published)},"

    def require(self, source: Source, all_series: list[Series], published: Series | None = None) -> bool:
        """Whether every series holds values. If not, the outcome says why."""
        lacking = [series for series in all_series if series.status != "ok" or not series.values]
        to_blame = []
        for series in lacking:
            if series.status in ("unknown", "unread") and not has_failed(self.history, series.job):
                self.outcome.unknown.append(
                    Reason("unreadable", f"cannot read {source.describe(series.rank)}: {series.detail}")
                )
            elif series.status != "unreadable" and self._was_cut_off(series.job):
                text = (
                    f"{source.describe(series.rank)} had no value when `until` stopped the job: {_detail(series)}. "
                    "Stop it later, or flush the file; or correct the source"
                )
                self.outcome.unknown.append(Reason("not-reached", text))
            else:
                to_blame.append(series)
        if to_blame:
            first = to_blame[0]
            status = {"ok": "empty", "unknown": "missing", "unread": "missing"}.get(first.status, first.status)
            who = _who(first) if len(to_blame) == 1 else f"ranks {', '.join(str(s.rank) for s in to_blame)}"
            what = source.describe(first.rank if len(to_blame) == 1 else None)
            message = f"{what} is {_STATUS_WORDS.get(status, status)} for {who}: {_detail(first)}"
            if published:
                message = f"{self.name(published)} cannot be checked, as {message}"
            finding = self.finding([published] if published else to_blame, message, _STATUS_FIXES.get(status))
            finding.evidence = [f"{_who(s)}: {_detail(s)}" for s in to_blame[1:_LINES_OF_EVIDENCE]]
            self.outcome.absences.append(finding)
        return not lacking

    def _was_cut_off(self, job: str) -> bool:
        ending = self.history.ending(job)
        return ending is not None and ending.how == "until"

    def report(
        self,
        published: Series,
        pairing: Pairing,
        right: str,
        others: dict[str, list[Pair]] | None = None,
        usual_fix: str = USUAL_FIX,
    ) -> None:
        """Adds what is wrong with a pairing to the outcome. `right` names the right answer."""
        self.plot_pairs(published, pairing, right)
        if wrong := [pair for pair in pairing.pairs if not self.is_right(pair)]:
            finding = self._mismatch(published, wrong, right, others or {}, usual_fix)
            if len(pairing.pairs) > 1:
                finding.evidence.append(f"{len(wrong)} of {len(pairing.pairs)} compared values differ")
            if pairing.shortfall:
                finding.evidence.append(f"also, it {pairing.shortfall}")
            self.add(finding, wrong[0].actual, settled=bool(wrong[0].place))
        elif pairing.shortfall:
            fix = "Give both sides the same steps and flush the logger; or see `at: last` and `gaps`."
            self.outcome.absences.append(self.finding([published], f"{self.name(published)} {pairing.shortfall}", fix))
        else:
            self.heed_doubt(published, pairing)

    def add(self, finding: Finding, actual: Value, settled: bool) -> None:
        """A summary from a job that failed half-way differs because of the failure, unless it is not finite."""
        failed = any(has_failed(self.history, job) for job in self._jobs)
        excused = failed and not settled and math.isfinite(actual.number)
        (self.outcome.absences if excused else self.outcome.findings).append(finding)

    def _mismatch(
        self, published: Series, wrong: list[Pair], right: str, others: dict[str, list[Pair]], fix: str
    ) -> Finding:
        pair = wrong[0]
        expected = apply(function_of(self.check), pair.values)
        place = f" {pair.place}" if pair.place else ""
        message = f"{self.name(published)} is {show(pair.actual.number)}{place}, but {right} is {show(expected)}"
        if show(expected) == show(pair.actual.number) and not math.isfinite(expected):
            message = f"{self.name(published)} is {show(expected)}{place}"
        world = len(self.history.rank_nodes(next(iter(pair.parts), published).job))
        if pair.actual.is_blank:
            message = f"{self.name(published)} is empty{place}, which is how pandas writes NaN, but {right} is "
            message += show(expected)
            fix = "Find what made it NaN on its way to the file. If it is meant to be empty, say `skip_nan: true`."
        elif poisoned := [s.name for s, values in pair.parts.items() if any(math.isnan(v.number) for v in values)]:
            message += f"; {', '.join(poisoned)} had NaN"
            fix = "One NaN poisons a total: find its cause there, or leave it out and say `skip_nan: true`."
        elif overflown := [s.name for s, values in pair.parts.items() if any(math.isinf(v.number) for v in values)]:
            message += f"; {', '.join(overflown)} had infinity"
            fix = "Infinity equals nothing: find the overflow or the division by zero there."
        elif formula := matching_formula(self.check, wrong, published, others, world):
            message, fix = f"{message}; it matches {formula.words}", formula.fix
        finding = self.finding([published], message, fix, pair.actual, expected)
        finding.evidence = [_holds(s, values) for s, values in pair.parts.items()][:_LINES_OF_EVIDENCE]
        if len(groups := {value.group for value in published.values}) > 1:
            finding.evidence.append(f"the source spans {len(groups)} files or runs; this is {pair.actual.group}")
        return finding

    def finding(
        self,
        publishers: list[Series],
        message: str,
        fix: str | None,
        actual: Value | None = None,
        expected: float | None = None,
    ) -> Finding:
        first = publishers[0]
        write = self._last_write(first)
        stack = (actual and actual.stack) or (write and write.stack) or []
        return Finding(
            kind="metric-mismatch",
            message=message,
            job=first.job,
            ranks=[series.rank for series in publishers if series.rank is not None],
            nodes=sorted({series.node for series in publishers if series.node}),
            path=first.path and self.history.shorten(first.path),
            expected=finite(expected),
            actual=finite(actual.number if actual else None),
            source=self.history.source(stack),
            fix=fix,
            time=actual.time if actual and actual.time is not None else write.time if write else None,
        )

    def _last_write(self, series: Series) -> FileChanged | None:
        if series.path is None or series.node is None:
            return None
        for change in reversed(self.history.of(FileChanged)):
            if change.stack and change.how not in ("mkdir", "rmdir") and is_within(change.path, series.path):
                disks = {self.history.disk(node, change.path) for node in (change.node, series.node)}
                if len(disks) == 1:
                    return change
        return None


def _who(series: Series) -> str:
    return f"{series.name} ({series.node})" if series.node and series.rank is not None else series.name


def _detail(series: Series) -> str:
    return series.detail or "it holds no value that fits"


def _holds(series: Series, values: list[Value]) -> str:
    shown = [show(v.number) + ("" if v.weight is None else f" (weight {show(v.weight)})") for v in values[:6]]
    more = f" and {len(values) - len(shown)} more" if len(values) > len(shown) else ""
    return f"{_who(series)}: {', '.join(shown) or 'no values'}{more}"

"""Lines up the values that a job published on one rank with those that it published on several."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from distlab.checks.evaluation.settings import EvaluationSettings
from distlab.checks.evaluation.shares import OTHER_SAMPLES, Shares, shares_behind
from distlab.checks.evaluation.timeline import Publication, Timeline
from distlab.checks.evaluation.values import Key, Value

_TOLERANCE, _ROUGH_TOLERANCE, _ABS_TOLERANCE = 5e-5, 2e-2, 2e-6
_MOST_PAIRS, _MOST_SUMS = 20, 16
# Words only keep a value out. A rounded time can pass every experiment by chance.
_UNITS = re.compile(r"[mun]?s|secs?|seconds?|mins|minutes?|h|hours?|[kmg]i?b|\w*/(s|sec)|m?s/\w+", re.IGNORECASE)
_MEASURES = re.compile(
    r"(?<![a-z])((run|wall)?time|elapsed|took|duration|eta|secs?|seconds?|ms|latency|throughput|speed|mem|memory|"
    r"[kmg]i?b|fps|mfu|timestamp)(?![a-z])|/s$|_s$",
    re.IGNORECASE,
)
_OF_ONE_RANK = re.compile(r"(?<![a-z])(local|shard|own|per.rank|this.rank)(?![a-z])|_step$", re.IGNORECASE)
_OVER_RANKS = re.compile(r"(?<![a-z])(min|max|std|spread|range|worst|lowest|highest)(?![a-z])", re.IGNORECASE)


def is_near(one: float, other: float, precision: float = 0.0, tolerance: float = _TOLERANCE) -> bool:
    return abs(one - other) <= max(tolerance * abs(one), _ABS_TOLERANCE) + precision * (1 + 1e-6)


@dataclass(eq=False)
class Pair:
    """One value, as a single rank published it and as one of several did."""

    single: Timeline
    alone: Publication
    ranks: dict[int, Timeline]
    publisher: int
    together: Publication
    world: int
    precision: float

    @property
    def key(self) -> Key:
        return self.alone.value.key

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def expected(self) -> float:
        return self.alone.value.number

    @property
    def actual(self) -> float:
        return self.together.value.number

    @cached_property
    def shares(self) -> list[Shares]:
        return shares_behind(self.single, self.alone, self.ranks, self.publisher, self.together, self.world)

    @property
    def dividing(self) -> Shares | None:
        """The last evaluation behind it whose samples the ranks divide."""
        return next((each for each in reversed(self.shares) if not each.is_copied), None)

    @property
    def why_incomparable(self) -> str | None:
        reasons = [each.why_incomparable for each in self.shares] or [OTHER_SAMPLES]
        return next(filter(None, reasons), None)

    @property
    def tolerance(self) -> float:
        return _ROUGH_TOLERANCE if any(each.is_rough for each in self.shares) else _TOLERANCE

    @property
    def agrees(self) -> bool:
        return is_near(self.expected, self.actual, 0.0, self.tolerance)

    @property
    def differs(self) -> bool:
        """By more than rounding can explain. One unit of the last digit is neither this nor agreement."""
        return not is_near(self.expected, self.actual, 2 * self.precision, self.tolerance)

    def is_a_fraction(self, number: float, slack: float) -> bool:
        """Whether a number could be a share of the samples, as an accuracy is."""
        return any(_is_a_fraction(number, slack, each.size) for each in self.shares)

    @property
    def is_discrete(self) -> bool:
        return 0 <= self.expected <= 100 and self.is_a_fraction(self.expected, self.precision)

    @property
    def could_be_a_tie(self) -> bool:
        """Such as 69 of 200, which prints as 0.34 or as 0.35."""
        return self.precision < 1e-5 * abs(self.expected) or self.is_a_fraction((self.expected + self.actual) / 2, 0.0)

    def fits_a_share_of(self, size: int) -> bool:
        return math.isfinite(self.actual) and _is_a_fraction(self.actual, self.precision, size)

    def _is_a_total_over(self, *divisors: int) -> bool:
        """Whether it is the sum of what the ranks gave to some reduction, divided by one of these."""
        sums = [math.fsum(each) for each in self.shares[-1].reduced[-_MOST_SUMS:] if len(set(each)) > 1]
        quotients = (each * scale / by for each in sums for by in divisors if by for scale in (1, 100))
        return any(is_near(self.actual, each, self.precision, 1e-6) for each in quotients)

    @property
    def is_a_mean_over_samples(self) -> bool:
        """Over all that the ranks evaluate. Unlike above, all ranks may give the same: small counts often do."""
        if (shares := self.dividing) is None:
            return False
        means = (math.fsum(each) * self.scale / sum(shares.sizes) for each in shares.reduced)
        return any(is_near(self.actual, each, self.precision, 1e-6) for each in means)

    @property
    def fits_a_reduction(self) -> bool:
        return bool(self.shares) and self._is_a_total_over(1, self.world, sum(self.shares[-1].sizes))

    @property
    def is_from_all_ranks(self) -> bool:
        """Whether the ranks' reductions show so, which spares a run. A short value could match by chance."""
        return self.precision <= 1e-3 * abs(self.actual) and not self.is_discrete and self.fits_a_reduction

    @property
    def is_made_apart(self) -> bool:
        """Whether it is of a set that the ranks divide, with no word between them."""
        are_apart = all(not each.is_copied and not each.is_combined for each in self.shares)
        return bool(self.shares) and are_apart and not self.why_incomparable

    @property
    def is_uncombined(self) -> bool:
        """Whether one rank publishes it for all of them nevertheless."""
        return self.is_made_apart and not self.is_on_every_rank

    def found_in(self, ranks: dict[int, Timeline]) -> Pair | None:
        """The same value, with what the ranks did for it in another run."""
        series = ranks[self.publisher].series.get(self.together.value.key, ())
        same = [each for each in series if each.evaluations and is_near(self.actual, each.value.number)]
        if not same:
            return None
        together = min(same, key=lambda each: abs(each.evaluations - self.together.evaluations))
        return replace(self, ranks=ranks, together=together)

    def is_a_copy_of(self, other: Pair) -> bool:
        both = ((self.expected, other.expected), (self.actual, other.actual))
        return all(is_near(own, theirs, self.precision) for own, theirs in both)

    @property
    def is_an_exact_tie(self) -> bool:
        """Such as 3 of 6 samples, which is also 4 of the 8 that the ranks evaluate."""
        size, evaluated = self.shares[-1].size, sum(self.shares[-1].sizes)
        hits = round(self.expected * size / self.scale)
        return self.is_discrete and size != evaluated and hits * evaluated % size == 0

    @property
    def scale(self) -> int:
        """Of a value that is a share of the samples."""
        return 100 if max(self.expected, self.actual) > 1 or "%" in self.alone.value.unit else 1

    @property
    def may_agree_by_chance(self) -> bool:
        """Whether the way in which it was made suggests a mistake that these weights hide."""
        if not self.shares or (shares := self.shares[-1]).is_copied or self.why_incomparable:
            return False
        if shares.repeated or shares.dropped:
            is_unseen = not shares.is_combined or (self.is_an_exact_tie and not self._is_a_total_over(shares.size))
            return is_unseen or self._is_a_total_over(self.world, sum(shares.sizes))
        if self._is_a_total_over(1, shares.size):
            return False
        if len(set(shares.sizes)) > 1 and self._is_a_total_over(self.world):
            return True
        # A share's accuracy can be the whole set's.
        fits_a_share = self.fits_a_share_of(shares.sizes[self.publisher])
        return self.is_discrete and fits_a_share and not self._is_a_total_over(self.world) and not shares.is_gathered

    @property
    def is_on_every_rank(self) -> bool:
        evaluators = [each for each in self.ranks.values() if each.evaluations]
        return len(evaluators) > 1 and all(self.together.value.key in each.series for each in evaluators)

    @property
    def is_alike_on_all_ranks(self) -> bool:
        key = self.together.value.key
        return all(has_value(each, key, self.actual) for each in self.ranks.values() if key in each.series)


def _is_a_fraction(number: float, slack: float, size: int) -> bool:
    steps = (size / scale for scale in (1, 100))
    return any(abs(number * each - round(number * each)) <= (slack + 1e-6 * abs(number)) * each for each in steps)


def has_value(timeline: Timeline, key: Key, number: float) -> bool:
    values = (each.value.number for each in timeline.series.get(key, ()))
    return any(is_near(number, each, tolerance=1e-6) or (math.isnan(number) and math.isnan(each)) for each in values)


def could_be_a_result(series: Sequence[Publication], is_named: bool = False) -> bool:
    """What was published before any evaluation, or inside one, is none."""
    if not series[-1].evaluations or any(each.is_running for each in series):
        return False
    return is_named or not _is_said_to_be_none(series[-1].value)


def _is_said_to_be_none(value: Value) -> bool:
    name = value.key.name
    is_over_ranks = _OVER_RANKS.search(name) and re.search(r"ranks?\b", f"{name} {value.line}", re.IGNORECASE)
    return bool(_UNITS.fullmatch(value.unit) or _MEASURES.search(name) or _OF_ONE_RANK.search(name) or is_over_ranks)


def _distinct(series: Sequence[Publication]) -> list[Publication]:
    """The first of each value. With fixed weights a result comes again and again, and not as often in each run."""
    firsts: list[Publication] = []
    for each in series:
        number = each.value.number
        if not any(is_near(number, first.value.number) or repr(number) == repr(first.value.number) for first in firsts):
            firsts.append(each)
            if len(firsts) > _MOST_PAIRS:
                break
    return firsts


def _lined_up(one: list[Publication], many: list[Publication]) -> list[tuple[Publication, Publication]]:
    if len(one) != len(many):
        one, many = _distinct(one), _distinct(many)
    firsts: dict[object, tuple[Publication, Publication]] = {}
    for alone, together in zip(one, many, strict=True) if len(one) == len(many) else ():
        firsts.setdefault((f"{alone.value.number:.6g}", f"{together.value.number:.6g}"), (alone, together))
    return list(firsts.values())[:_MOST_PAIRS]


def pair_values(
    settings: EvaluationSettings, single: Timeline, ranks: dict[int, Timeline], world: int
) -> Iterator[Pair]:
    """Those that may be results. Only an experiment shows which are."""
    # With fixed weights, each different evaluation gives a result one value. Lists of batches or samples have more.
    most = len({(each.identity, *each.samples) for each in single.evaluations})
    for key, whole_series in single.series.items():
        if not settings.wants(key.name) or (found := _same_series(key, single, ranks)) is None:
            continue
        publisher, both = found[0], (whole_series, found[1])
        if not all(could_be_a_result(series, bool(settings.results)) for series in both):
            continue
        one, many = map(_after_evaluating, both)
        values = [each.value for each in (*one, *many)]
        if all(each.is_count for each in values) and not settings.results:
            continue
        # A best value so far begins at 0 or at infinity.
        if len([each for each in _distinct(one) if each.value.number not in (0, math.inf, -math.inf)]) > most:
            continue
        precision = min((each.precision for each in values if math.isfinite(each.number)), default=0.0)
        for alone, together in _lined_up(one, many):
            if math.isfinite(alone.value.number):
                yield Pair(single, alone, ranks, publisher, together, world, precision)


def _same_series(key: Key, single: Timeline, ranks: dict[int, Timeline]) -> tuple[int, list[Publication]] | None:
    """The first rank that has it. Its line may be worded otherwise, as with "1 GPU" and "4 GPUs"."""
    if found := next(((rank, each.series[key]) for rank, each in ranks.items() if key in each.series), None):
        return found
    rank, first = next(iter(ranks.items()))
    namesakes = [
        [each for each in own.series if each not in other.series and (each.source, each.name) == (key.source, key.name)]
        for own, other in ((single, first), (first, single))
    ]
    return (rank, first.series[namesakes[1][0]]) if list(map(len, namesakes)) == [1, 1] else None


def _after_evaluating(series: list[Publication]) -> list[Publication]:
    """Training and evaluation may share a name. Then only what directly follows an evaluation counts."""
    later = [each for each in series if each.evaluations]
    return [each for each in later if each.is_fresh] or later

"""Names the formula that wrong values do match."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from distlab.checks.metrics.arithmetic import FUNCTION_WORDS, agree, apply, function_of, rounding
from distlab.checks.metrics.pairing import Pair
from distlab.checks.metrics.values import Series, Value
from distlab.scenario.metrics import MetricCheck

USUAL_FIX = "Compute the value from all ranks' data, or correct `equals` if it is meant to be something else."
_REDUCE = (
    "Reduce over all ranks before publishing: all_reduce the sums and the counts (Lightning: sync_dist=True)."
)
_WEIGH = "Reduce the sums and the counts separately, and divide once."
_OPERATION = "Use the reduction that the metric needs; all_reduce adds unless told otherwise."
_KEYS = "Reduce the same keys in the same order on every rank, for instance in sorted order."
_PAIRS_TRIED = 50


class Formula(NamedTuple):
    words: str
    fix: str
    compute: Callable[[Pair], float]


def matching_formula(
    check: MetricCheck, pairs: list[Pair], publisher: Series, others: dict[str, list[Pair]], world: int
) -> Formula | None:
    """The first formula that gives every one of the wrong values. `others` has other metrics' pairs."""
    function, pairs = function_of(check), pairs[:_PAIRS_TRIED]
    members = sorted(
        {s for pair in pairs for s in pair.parts}, key=lambda s: (s.rank != publisher.rank, s.name)
    )
    candidates = (
        *_partial(function, members, publisher),
        *_other_functions(function, check.equals.axis, members),
        *_scaled(function, world),
        *_mixed_keys(function, members, others),
    )
    for formula in candidates:
        if all(
            agree(
                check, pair.actual.number, formula.compute(pair), rounding(function, pair.actual, pair.values)
            )
            for pair in pairs
        ):
            return formula
    return None


def _partial(function: str, members: list[Series], publisher: Series) -> Iterator[Formula]:
    def among(chosen: Callable[[Series], bool]) -> Callable[[Pair], float]:
        return lambda pair: apply(
            function, [v for s, values in pair.parts.items() if chosen(s) for v in values]
        )

    def alone(member: Series) -> Formula:
        return Formula(f"{member.name}'s value alone", _REDUCE, among(lambda series: series is member))

    def on(node: str | None) -> Formula:
        words = f"the {FUNCTION_WORDS[function]} over the ranks of {node} alone"
        return Formula(words, "Reduce over the whole world, not one node.", among(lambda s: s.node == node))

    if len(members) > 1:
        # Another rank's value is tried late: it is also the minimum or the maximum as often as not.
        yield from (alone(member) for member in members if member.rank in (publisher.rank, 0))
        nodes = [member.node for member in members]
        yield from (on(node) for node in dict.fromkeys(nodes) if 1 < nodes.count(node) < len(nodes))


def _other_functions(function: str, axis: str, members: list[Series]) -> Iterator[Formula]:
    def of(name: str) -> Callable[[Pair], float]:
        return lambda pair: apply(name, pair.values)

    def of_each(outer: str) -> Callable[[Pair], float]:
        return lambda pair: apply(outer, [Value(apply(function, values)) for values in pair.parts.values()])

    def by_peers(pair: Pair) -> float:
        weighted = [replace(v, number=v.number * (v.weight or 0)) for v in pair.values]
        return apply("sum", weighted if function == "weighted_mean" else pair.values) / len(pair.parts)

    def one(member: Series) -> Formula:
        return Formula(
            f"{member.name}'s value alone", _REDUCE, lambda p: apply(function, p.parts.get(member, []))
        )

    whose = {"steps": "the steps'", "trials": "the trials'"}.get(axis, "the ranks'")
    if len(members) > 1 and function in ("mean", "weighted_mean", "ratio"):
        yield Formula("a mean of means, the unweighted mean of each rank's own", _WEIGH, of_each("mean"))
        yield Formula("the sum of the ranks' values", _OPERATION, of_each("sum"))
        yield Formula("the sum divided by the number of ranks or peers", _WEIGH, by_peers)
    for name in ("sum", "mean", "weighted_mean", "count"):
        words = "unweighted mean" if (name, function) == ("mean", "weighted_mean") else FUNCTION_WORDS[name]
        yield Formula(f"the {words} of {whose} values", _WEIGH if "mean" in name else _OPERATION, of(name))
    for name in ("min", "max"):
        yield Formula(f"the {FUNCTION_WORDS[name]} of {whose} values", _OPERATION, of(name))
    yield from map(one, members if len(members) > 1 else ())
    for words, index, fix in (
        ("last", -1, "If only the last value is meant, add `at: last` to the check, or record steps."),
        ("first", 0, "Publish at the end too: the series is cut short after its first value."),
    ):
        yield Formula(f"what {whose} {words} values alone give", fix, _at(function, index))


def _at(function: str, index: int) -> Callable[[Pair], float]:
    return lambda pair: apply(function, [series.values[index] for series in pair.parts if series.values])


def _scaled(function: str, world: int) -> Iterator[Formula]:
    if world > 1:
        yield Formula(
            f"the right value times the number of ranks, {world}, as a sum over ranks would be",
            "Divide by the world size after all_reduce.",
            lambda pair: apply(function, pair.values) * world,
        )
        yield Formula(
            f"the right value divided by the number of ranks, {world}",
            "Divide once only, and by the number of samples.",
            lambda pair: apply(function, pair.values) / world,
        )


def _mixed_keys(function: str, members: list[Series], others: dict[str, list[Pair]]) -> Iterator[Formula]:
    """Reductions pair up by position, so some or all ranks may have sent another metric."""

    def swapped(name: str, ranks: set[int | None]) -> Callable[[Pair], float]:
        twins = {id(pair.actual): pair for pair in others[name]}

        def compute(pair: Pair) -> float:
            if (twin := twins.get(id(pair.actual))) is None:
                return math.nan
            own = [v for series, values in pair.parts.items() if series.rank not in ranks for v in values]
            theirs = [v for series, values in twin.parts.items() if series.rank in ranks for v in values]
            return apply(function, own + theirs)

        return compute

    ranks = sorted(member.rank for member in members if member.rank is not None)
    for name in others:
        words = f"the {FUNCTION_WORDS[function]} of another metric, {name}"
        yield Formula(words, _KEYS, swapped(name, set(ranks)))
        subsets = [*([rank] for rank in ranks), ranks[1:], ranks[1::2], ranks[len(ranks) // 2 :]]
        for subset in subsets if len(ranks) > 1 else ():
            who = f"rank{'s' * (len(subset) > 1)} {', '.join(map(str, subset))}"
            yield Formula(f"a mix of keys, with {name} from {who}", _KEYS, swapped(name, set(subset)))

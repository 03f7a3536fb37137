"""Names the formula that wrong values do match."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from distlab.checks.metrics.arithmetic import FUNCTION_WORDS, apply, function_of
from distlab.checks.metrics.pairing import Pair
from distlab.checks.metrics.settings import MetricCheck
from distlab.checks.metrics.values import Series, Value

USUAL_FIX = "Compute the value from all ranks' data, or correct `equals` if it is meant to be something else."
REDUCE = "Reduce over all ranks before publishing: all_reduce the sums and the counts (Lightning: sync_dist=True)."
WEIGH = "Reduce the sums and the counts separately, and divide once."
OPERATION = "Use the reduction that the metric needs; all_reduce adds unless told otherwise."
KEYS = "Reduce the same keys in the same order on every rank, for instance in sorted order."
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
    members = sorted({s for pair in pairs for s in pair.parts}, key=lambda s: (s.rank != publisher.rank, s.name))
    several = members if len(members) > 1 else []
    # Formulas can coincide, so the commoner mistakes come first.
    candidates = (
        *(_alone(function, member) for member in several if member.rank in (publisher.rank, 0)),
        *(_badly_weighted(function) if several else ()),
        *_one_node(function, members),
        *_other_functions(function, check.equals.axis),
        *(_alone(function, member) for member in several),
        *_one_end(function),
        *_scaled(function, world),
        *_mixed_keys(function, members, others),
    )
    for formula in candidates:
        if all(pair.gives(check, formula.compute(pair)) for pair in pairs):
            return formula
    return None


def _among(function: str, chosen: list[Series]) -> Callable[[Pair], float]:
    return lambda pair: apply(function, [value for series in chosen for value in pair.parts.get(series, [])])


def _alone(function: str, member: Series) -> Formula:
    return Formula(f"{member.name}'s value alone", REDUCE, _among(function, [member]))


def _one_node(function: str, members: list[Series]) -> Iterator[Formula]:
    for node in dict.fromkeys(member.node for member in members):
        local = [member for member in members if member.node == node]
        if 1 < len(local) < len(members):
            words = f"the {FUNCTION_WORDS[function]} over the ranks of {node} alone"
            yield Formula(words, "Reduce over the whole world, not one node.", _among(function, local))


def _badly_weighted(function: str) -> Iterator[Formula]:
    def of_each(outer: str) -> Callable[[Pair], float]:
        return lambda pair: apply(outer, [Value(apply(function, values)) for values in pair.parts.values()])

    def by_peers(pair: Pair) -> float:
        weighted = [replace(v, number=v.number * (v.weight or 0)) for v in pair.values]
        return apply("sum", weighted if function == "weighted_mean" else pair.values) / len(pair.parts)

    if function in ("mean", "weighted_mean", "ratio"):
        yield Formula("a mean of means, the unweighted mean of each rank's own", WEIGH, of_each("mean"))
        yield Formula("the sum of the ranks' values", OPERATION, of_each("sum"))
        yield Formula("the sum divided by the number of ranks or peers", WEIGH, by_peers)


def _other_functions(function: str, axis: str) -> Iterator[Formula]:
    def of(name: str) -> Callable[[Pair], float]:
        return lambda pair: apply(name, pair.values)

    whose = {"steps": "the steps'", "trials": "the trials'"}.get(axis, "the ranks'")
    for name in ("sum", "mean", "weighted_mean", "min", "max") if function != "source" else ():
        words = "unweighted mean" if (name, function) == ("mean", "weighted_mean") else FUNCTION_WORDS[name]
        fix = WEIGH if "mean" in name and "mean" in function else OPERATION
        yield Formula(f"the {words} of {whose} values", fix, of(name))


def _one_end(function: str) -> Iterator[Formula]:
    def at(index: int) -> Callable[[Pair], float]:
        return lambda pair: apply(function, [series.values[index] for series in pair.parts if series.values])

    yield Formula("the last values alone", "If only they are meant, add `at: last` to the check.", at(-1))
    yield Formula("the first values alone, as if it were cut short", "Publish at the end too.", at(0))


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
        yield Formula(words, KEYS, swapped(name, set(ranks)))
        subsets = [*([rank] for rank in ranks), ranks[1:], ranks[1::2], ranks[len(ranks) // 2 :]]
        for subset in subsets if len(ranks) > 1 else ():
            who = f"rank{'s' * (len(subset) > 1)} {', '.join(map(str, subset))}"
            yield Formula(f"a mix of keys, with {name} from {who}", KEYS, swapped(name, set(subset)))

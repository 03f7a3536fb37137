"""Names the mistake that makes a result depend on the number of ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from distlab.base.words import counted, name_ranks
from distlab.checks.evaluation.comparing import Pair, is_near
from distlab.checks.evaluation.experiments import Mismatch
from distlab.checks.evaluation.shares import Shares
from distlab.checks.metrics.formulas import KEYS, OPERATION, REDUCE, WEIGH
from distlab.checks.naming_ranks import at
from distlab.history.history import History

_UNPAD = (
    "Leave the repeated samples out of the result, or give each rank its share without padding, as in "
    "`Subset(dataset, range(rank, len(dataset), world_size))`."
)
_IN_LIGHTNING = " Lightning pads again unless its Trainer has `use_distributed_sampler=False`."
_KEEP_ALL = "Evaluate every sample: turn `drop_last` off, and give the remainder to some ranks."
_GATHER = "Gather the ranks' sums and counts, or their predictions, and compute the value once."


class Cause(NamedTuple):
    what: str
    words: str
    fix: str


def cause_of(mismatch: Mismatch, all_mismatches: list[Mismatch], history: History) -> Cause:
    """Causes can coincide, so those that move a value the most come first."""
    return next(_causes(mismatch, [each.pair for each in all_mismatches], history))


def _causes(mismatch: Mismatch, others: list[Pair], history: History) -> Iterator[Cause]:
    pair, world = mismatch.pair, mismatch.pair.world
    shares = pair.dividing or pair.shares[-1]
    empty = [rank for rank, size in enumerate(shares.sizes) if not size]
    if not math.isfinite(pair.actual) and empty:
        words = f"it is NaN from an empty shard: {name_ranks(empty)} got none of the {counted(shares.size, 'sample')}"
        yield Cause("empty-shard", words, WEIGH)
    if mismatch.origin == "one-rank":
        own = f"{shares.sizes[pair.publisher]:,} of {counted(shares.size, 'sample')}"
        yield Cause("one-share", f"it is rank {pair.publisher}'s share alone, {own}", REDUCE)
    if mismatch.origin == "unclear":
        words = (
            f"the ranks evaluate {counted(sum(shares.sizes), 'sample')} for a set of {shares.size:,}, and the value is "
            f"too coarse to show whether it covers them all or only rank {pair.publisher}'s"
        )
        yield Cause("unexplained", words, f"{_GATHER} Count each sample once. A larger set may show the cause.")
    if _is_off_by_its_samples(pair, shares):
        yield from _from_samples(pair, history)
    parts = _ranks_values(pair, shares)
    if partner := _mixed_with(pair, others):
        words = f"it is a mix of keys, with {partner.name}: the ranks reduce their values in different orders"
        yield Cause("key-order", words, KEYS)
    ratio = pair.actual / pair.expected if pair.expected else math.nan
    is_a_sum = _ranks_values(pair, shares, mean=False) and abs(ratio - world) < (world - 1) / 2
    if not parts and (is_a_sum or abs(ratio / world - 1) < 0.15):
        yield Cause("sum", f"it is the sum of the {world} ranks' values, where their mean is meant", OPERATION)
    if not parts and abs(ratio * world - 1) < 0.1:
        words = f"it is the right value divided by the number of ranks, {world}"
        yield Cause("divided-twice", words, "Divide once only, and by the number of samples.")
    yield from (*_from_samples(pair, history), *_from_means(pair, shares, parts))
    yield Cause("unexplained", "the ranks evaluate the same samples, and combine their values in another way", _GATHER)


def _is_off_by_its_samples(pair: Pair, shares: Shares) -> bool:
    """With few right answers, one more doubles an accuracy, as a sum over two ranks would."""
    most = pair.scale * (shares.repeated + shares.dropped) / shares.size
    is_within_reach = abs(pair.actual - pair.expected) <= most
    return pair.is_discrete and is_within_reach and pair.is_a_mean_over_samples


def _from_samples(pair: Pair, history: History) -> Iterator[Cause]:
    for shares in reversed(pair.shares):
        stack = next(iter(shares.parts.values())).stack
        where = at(history.source(stack))
        whole = counted(shares.size, "sample")
        if shares.repeated >= shares.size:
            words = f"the ranks' shares{where} overlap, so that {whole} count as {sum(shares.sizes):,}"
            yield Cause("padding", words, _UNPAD)
        elif shares.repeated:
            extra = counted(shares.repeated, "repeated one")
            is_lightnings = any("lightning/" in file and not history.is_user_code(file) for file, *_ in stack)
            fix = _UNPAD + _IN_LIGHTNING * is_lightnings
            yield Cause("padding", f"it counts padding: the sampler{where} pads {whole} with {extra}", fix)
        elif shares.dropped:
            words = f"no rank evaluates {shares.dropped:,} of the {whole}{where}"
            yield Cause("dropped-samples", words, _KEEP_ALL)
        elif not shares.is_copied and sum(shares.sizes) > shares.size:
            words = f"the loader{where} drops its last batch, so that one rank evaluates only {whole}"
            yield Cause("dropped-samples", words, _KEEP_ALL)


def _from_means(pair: Pair, shares: Shares, parts: list[float]) -> Iterator[Cause]:
    sizes = ", ".join(f"{each:,}" for each in shares.sizes[:8]) + (", ..." if pair.world > 8 else "")
    are_uneven = len(set(shares.sizes)) > 1
    batches = [each.batches for each in (shares.whole, *shares.parts.values())]
    has_short_batches = any(len(set(each)) > 1 for each in batches)
    slack = 2 * pair.precision
    weighted = math.fsum(each * size for each, size in zip(parts, shares.sizes, strict=False)) / shares.size
    uneven = f"it is a mean of means, over shards of {sizes} samples"
    if parts and are_uneven and is_near(pair.expected, weighted, slack, pair.tolerance):
        yield Cause("mean-of-means", uneven, WEIGH)
    if parts and not min(parts) - slack <= pair.expected <= max(parts) + slack:
        words = "it is computed shard by shard and then averaged, and the mean of the shards' values is not the whole's"
        yield Cause("shard-by-shard", words, _GATHER)
    if parts:
        counts = "tokens or in their batches" if has_short_batches else "tokens"
        words = (
            "it is a mean of means, the unweighted mean of each rank's own value: either the shards differ in their "
            f"counts of {counts}, or the metric cannot be computed shard by shard, as a correlation cannot"
        )
        yield Cause("mean-of-means", words, _GATHER)
    if abs(pair.actual - pair.expected) < 0.25 * abs(pair.expected) and (are_uneven or has_short_batches):
        words = uneven if are_uneven else "it is a mean of means, over batches of unequal sizes"
        yield Cause("mean-of-means", words.replace("it is", "it is most likely"), WEIGH)


def _ranks_values(pair: Pair, shares: Shares, mean: bool = True) -> list[float]:
    """What the ranks gave to the reduction whose mean, or sum, was published. Empty if there was none."""
    is_near_a_sum = abs(pair.actual) > abs(pair.expected) * (1 + pair.world) / 2
    # A job may divide before it reduces, and give a percentage after.
    factors = (1, pair.world) if mean and not is_near_a_sum else (1,)
    for values, factor, scale in product(shares.reduced, factors, (1, 100)):
        own = [each * factor * scale for each in values]
        if is_near(pair.actual, sum(own) / (pair.world if mean else 1), pair.precision):
            return own
    return []


def _mixed_with(pair: Pair, others: list[Pair]) -> Pair | None:
    """What one value of a mix gains, the others lose."""
    beside = [
        each
        for each in others
        if each.key.source == pair.key.source and each.name != pair.name and math.isfinite(each.actual)
        if each.together.evaluations == pair.together.evaluations
    ]
    own_error = pair.actual - pair.expected
    for group in (*combinations(beside[:8], 1), *combinations(beside[:8], 2), beside):
        errors = [each.actual - each.expected for each in group]
        size = max(abs(each.expected) for each in (pair, *group))
        # Shares that add up to one, such as an accuracy and an error rate, move against each other too.
        add_up = any(is_near(total, pair.expected + sum(each.expected for each in group), 0.01) for total in (1, 100))
        is_conserved = abs(own_error + sum(errors)) < 0.1 * abs(own_error)
        if group and is_conserved and not add_up and abs(own_error) > 0.03 * size:
            return max(group, key=lambda each: abs(each.actual - each.expected))
    return None

"""What a value with few possible outcomes, such as an accuracy on a small set, proves by staying the same."""

from __future__ import annotations

from typing import Literal

from distlab.base.words import counted
from distlab.checks.evaluation.chance import in_units
from distlab.checks.evaluation.comparing import Pair, is_near

Origin = Literal["all-ranks", "one-rank", "unclear"]
"""Whose samples a published value covers."""

# Below these, a value stays the same in two runs by chance more than about once in a thousand.
_FEW_SAMPLES, _FEW_UNITS = 1000, 100


def origin_of_unmoved(pair: Pair, disturbed: list[Pair]) -> Origin:
    """For a value that stayed when the other ranks' outputs changed. `disturbed` has it as each such run made it."""
    shares = pair.dividing
    if shares is None or not (pair.is_discrete or in_units(pair.actual, pair.precision) < _FEW_UNITS):
        return "one-rank"
    own, evaluated = shares.sizes[pair.publisher], sum(shares.sizes)
    if disturbed and all(_could_be_a_total(each) and each.is_alike_on_all_ranks for each in (pair, *disturbed)):
        # The ranks' total stayed too, so the runs showed nothing, and only the arithmetic can tell.
        could_be_own = not pair.is_discrete or pair.fits_a_share_of(own)
        return "unclear" if could_be_own else "all-ranks"
    if pair.is_discrete and evaluated < _FEW_SAMPLES and pair.fits_a_share_of(evaluated):
        return "unclear" if shares.is_gathered or not pair.fits_a_share_of(own) else "one-rank"
    return "one-rank"


def _could_be_a_total(pair: Pair) -> bool:
    return pair.fits_a_reduction or pair.is_a_mean_over_samples


def why_blind(draws: list[list[Pair]]) -> str | None:
    """Why a result's agreement shows nothing. `draws` has its values under each draw of the weights."""
    suspects = [[each for each in pairs if _hidden_mistake(each)] for pairs in draws]
    if not all(suspects):
        return None
    first = suspects[0][0]
    never_varied = all(any(is_near(first.expected, each.expected) for each in pairs) for pairs in suspects)
    if not never_varied and not all(any(each.is_an_exact_tie for each in pairs) for pairs in suspects):
        return None
    remedy = "evaluate a set of another size or with unbalanced classes" if first.is_discrete else "print more digits"
    return (
        f"with the weights that the lab drew, it would be the same on one rank as on {first.world} "
        f"even if it {_hidden_mistake(first)}; {remedy}"
    )


def _hidden_mistake(pair: Pair) -> str | None:
    """One that the ranks' shares invite, and that fits the published value."""
    if not pair.may_agree_by_chance:
        return None
    shares = pair.shares[-1]
    if shares.repeated:
        return (
            f"counted the padding of {counted(shares.size, 'sample')} with {counted(shares.repeated, 'repeated one')}"
        )
    if shares.dropped:
        return f"left out the {shares.dropped:,} of {counted(shares.size, 'sample')} that no rank evaluates"
    means = (sum(each) * scale / pair.world for each in shares.reduced for scale in (1, 100))
    if len(set(shares.sizes)) > 1 and any(is_near(pair.actual, each, pair.precision) for each in means):
        return "were a plain mean over shards of unequal sizes"
    return None

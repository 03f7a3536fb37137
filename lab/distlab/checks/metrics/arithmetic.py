"""The functions of `equals`, and when two numbers agree."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence

from distlab.checks.metrics.settings import MetricCheck
from distlab.checks.metrics.values import Value

DEFAULT_ABS_TOLERANCE = 1e-8
# Above these, float32 and float64 can no longer count in ones.
_FLOAT32_COUNTS_TO, _FLOAT64_COUNTS_TO = 2**24, 2**53
FUNCTION_WORDS = {
    "mean": "mean",
    "weighted_mean": "weighted mean",
    "sum": "sum",
    "ratio": "ratio of sums",
    "min": "minimum",
    "max": "maximum",
    "count": "count",
    "source": "value",
}


def function_of(check: MetricCheck) -> str:
    if check.equals.divided_by:
        return "ratio"
    return check.equals.form if check.equals.operand else "source"


def total(numbers: Iterable[float]) -> float:
    listed = list(numbers)
    try:
        return math.fsum(listed)
    except (OverflowError, ValueError):
        return sum(listed)


def total_weight(values: Sequence[Value]) -> float:
    return total(1.0 if value.weight is None else value.weight for value in values)


def apply(function: str, values: Sequence[Value]) -> float:
    """NaN if any value that counts is NaN, or if there is nothing to divide by."""
    if function == "count":
        return float(len(values))
    if function == "weighted_mean":
        # A rank with an empty shard has no mean to speak of, and no say in the result.
        values = [value for value in values if value.weight != 0]
    numbers = [value.number for value in values]
    if not numbers or any(map(math.isnan, numbers)):
        return math.nan
    if function in ("weighted_mean", "ratio"):
        if function == "weighted_mean":
            numbers = [value.number * (1.0 if value.weight is None else value.weight) for value in values]
        return total(numbers) / (total_weight(values) or math.nan)
    if function in ("sum", "mean"):
        return total(numbers) / (len(numbers) if function == "mean" else 1)
    return {"min": min(numbers), "max": max(numbers), "source": numbers[-1]}[function]


def rounding(function: str, actual: Value, values: Sequence[Value]) -> float:
    """How far printing alone can have moved the two sides apart."""
    if function == "source":
        return max(value.precision for value in (actual, *values))
    # Whole numbers that are added up are counts, which printing does not round.
    errors = [value.precision for value in values if value.precision != 0.5 and function != "count"]
    if function == "ratio":
        return actual.precision + total(errors) / (abs(total_weight(values)) or 1)
    return actual.precision + (total(errors) if function == "sum" else max(errors, default=0.0))


def _are_counts(actual: float, expected: float, values: Sequence[Value]) -> bool:
    """Whether all are whole numbers that no arithmetic on the way can have rounded."""
    numbers = [value.number for value in values]
    size = max(abs(actual), abs(expected), total(map(abs, numbers)))
    if size >= _FLOAT64_COUNTS_TO or not all(float(each).is_integer() for each in (actual, expected, *numbers)):
        return False
    # Every large float32 is whole, so values that may all be such are not known to be counts.
    operands = numbers or [expected]
    is_float32 = all(struct.unpack("f", struct.pack("f", each)) == (each,) for each in (actual, *operands))
    return not is_float32 or max(map(abs, operands)) <= _FLOAT32_COUNTS_TO


def agree(
    check: MetricCheck, actual: float, expected: float, printed: float = 0.0, values: Sequence[Value] = ()
) -> bool:
    """`values` are those that the expected number is made of. Infinity, like NaN, agrees with nothing."""
    if not (math.isfinite(actual) and math.isfinite(expected)):
        return False
    is_exact = not check.has_own_tolerance and _are_counts(actual, expected, values)
    relative = 0 if is_exact else check.tolerance * abs(expected)
    if check.abs_tolerance is not None:
        return abs(actual - expected) <= max(relative, check.abs_tolerance)
    if printed:
        # A value just short of a rounding boundary may print on its other side.
        return abs(actual - expected) <= printed * (1 + 1e-9) + min(relative, printed / 2) or (
            abs(actual - expected) <= relative
        )
    return abs(actual - expected) <= max(relative, DEFAULT_ABS_TOLERANCE)


def show(number: float) -> str:
    if math.isnan(number):
        return "NaN"
    return str(int(number)) if abs(number) < 1e15 and number == int(number) else f"{number:.7g}"

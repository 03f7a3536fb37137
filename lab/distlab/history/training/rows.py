"""What a process leaves at each step, and the packed lists that hold it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from struct import Struct
from typing import Any, NamedTuple, get_args

from distlab.history.training.packed import Packed
from distlab.protocol.codes import WeightsMoment
from distlab.protocol.events import Stack
from distlab.protocol.training import WIDTH, Step

_MOMENTS: tuple[WeightsMoment, ...] = get_args(WeightsMoment)


class Input(NamedTuple):
    """What a model was called with."""

    step: int
    stack: Stack
    rows: Sequence[int]
    """Digests of the first rows."""
    size: int
    """Its number of rows."""
    elements: int


class Loss(NamedTuple):
    """A backward pass. Those of one `step` went into optimizer step `step + 1`."""

    step: int
    stack: Stack
    value: float | None
    output: str
    random_state: str


class Look(NamedTuple):
    moment: WeightsMoment
    step: int
    stack: Stack
    digests: str
    whole: str = ""
    non_finite: Sequence[int] = ()


def _optional(value: float | None) -> tuple[bool, float]:
    """NaN cannot stand for None, since it is a value that matters here."""
    return (False, 0.0) if value is None else (True, value)


class Counts(Packed[int]):
    LAYOUT = Struct("=I")

    def _pack(self, row: int) -> tuple[Any, ...]:
        return (row,)

    def _unpack(self, index: int, *fields: int) -> int:
        return fields[0]


class Steps(Packed[Step]):
    LAYOUT = Struct("=IdII?d?d")

    def _pack(self, row: Step) -> tuple[Any, ...]:
        rate, norm = _optional(row.learning_rate), _optional(row.gradient_norm)
        return row.number, row.time, row.site, row.optimizer, *rate, *norm

    def _unpack(self, index: int, *fields: Any) -> Step:
        number, time, site, optimizer, has_rate, rate, has_norm, norm = fields
        rate, norm = rate if has_rate else None, norm if has_norm else None
        return Step(number=number, time=time, site=site, optimizer=optimizer, learning_rate=rate, gradient_norm=norm)


class Losses(Packed[Loss]):
    LAYOUT = Struct("=II?d")

    def __init__(self, rows: Iterable[Loss] = ()) -> None:
        self._details: dict[int, tuple[str, str]] = {}
        """Only the first few have any."""
        super().__init__(rows)

    def _pack(self, row: Loss) -> tuple[Any, ...]:
        if row.output or row.random_state:
            self._details[len(self)] = row.output, row.random_state
        return row.step, self._number_of(row.stack), *_optional(row.value)

    def _unpack(self, index: int, *fields: Any) -> Loss:
        step, stack, has_value, value = fields
        return Loss(step, self._stacks[stack], value if has_value else None, *self._details.get(index, ("", "")))


class Inputs(Packed[Input]):
    LAYOUT = Struct("=IIQIQQ")

    def __init__(self, rows: Iterable[Input] = ()) -> None:
        self.all_rows = array("Q")
        """The `rows` of each, one after the other."""
        super().__init__(rows)

    def _pack(self, row: Input) -> tuple[Any, ...]:
        start = len(self.all_rows)
        self.all_rows.extend(row.rows)
        return row.step, self._number_of(row.stack), start, len(row.rows), row.size, row.elements

    def _unpack(self, index: int, *fields: Any) -> Input:
        step, stack, start, count, size, elements = fields
        return Input(step, self._stacks[stack], self.all_rows[start : start + count], size, elements)


class Looks(Packed[Look]):
    LAYOUT = Struct("=BIIQII")
    # A tensor that was passed over has dashes for its digest. Its bytes are those of one digest in four billion.
    _PASSED_OVER, _STAND_IN = "-" * WIDTH, "f" * WIDTH

    def __init__(self, rows: Iterable[Look] = ()) -> None:
        self._digests = bytearray()
        self._details: list[tuple[str, Sequence[int]]] = [("", ())]
        """`whole` and `non_finite`, which few have, or which stay the same for long."""
        super().__init__(rows)

    def _pack(self, row: Look) -> tuple[Any, ...]:
        digests = bytes.fromhex(row.digests.replace(self._PASSED_OVER, self._STAND_IN))
        if not self._digests.endswith(digests):
            self._digests += digests
        has_details = bool(row.whole or row.non_finite)
        if has_details and self._details[-1] != (row.whole, row.non_finite):
            self._details.append((row.whole, row.non_finite))
        start, details = len(self._digests) - len(digests), len(self._details) - 1 if has_details else 0
        return _MOMENTS.index(row.moment), row.step, self._number_of(row.stack), start, len(digests), details

    def _unpack(self, index: int, *fields: Any) -> Look:
        moment, step, stack, start, size, details = fields
        spaced = self._digests[start : start + size].hex(" ", WIDTH // 2)
        digests = spaced.replace(self._STAND_IN, self._PASSED_OVER).replace(" ", "")
        return Look(_MOMENTS[moment], step, self._stacks[stack], digests, *self._details[details])

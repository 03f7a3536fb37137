"""The first collective at which a group's ranks disagree."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, minority_ranks
from distlab.history.collectives import CallLog, Form
from distlab.history.coverage import losses
from distlab.history.groups import Group, groups_of
from distlab.history.history import History
from distlab.protocol.events import CallsReported, Collective, CollectivesFolded

_UNSEEN = -1


@dataclass(frozen=True)
class Divergence:
    sides: dict[str, dict[int, Collective]]
    """For each way in which it was called, the ranks that did so. The smallest side is first."""
    absent: list[int]
    """The ranks of its group that never made it."""

    @property
    def odd_ranks(self) -> list[int]:
        """Those whose call differs from the majority's, or all that made it if there is no majority."""
        return minority_ranks({name: list(side) for name, side in self.sides.items()}) if len(self.sides) > 1 else []

    @property
    def odd_call(self) -> Collective:
        return next(iter(next(iter(self.sides.values())).values()))

    @property
    def time(self) -> float:
        return min(call.time for side in self.sides.values() for call in side.values())

    @property
    def operations(self) -> set[str]:
        return {call.operation for side in self.sides.values() for call in side.values()}

    def describe_sides(self, history: History) -> list[str]:
        parts = []
        for signature, side in self.sides.items():
            by_line: dict[str | None, list[int]] = defaultdict(list)
            for rank, call in side.items():
                by_line[history.source(call.stack)].append(rank)
            parts += [f"{name_ranks(ranks)} called {signature}{at(line)}" for line, ranks in by_line.items()]
        return parts

    def describe(self, history: History) -> str:
        parts = self.describe_sides(history) + ([f"{name_ranks(self.absent)} never got there"] if self.absent else [])
        return f"the ranks first differ at collective {self.odd_call.sequence}: {'; '.join(parts)}"


class Comparison(NamedTuple):
    divergence: Divergence | None
    compared: int
    """The collectives at which two ranks or more were seen."""
    unseen: int
    """Those that they reached, and that the recorder had forgotten."""


def first_divergence(history: History, job: str, until: float = math.inf) -> Divergence | None:
    """In the last attempts of a job that failed. A rank that made a call only after `until` never got there."""
    if any(loss.cause != "overflow" for loss in losses(history, [Collective, CollectivesFolded])):
        return None  # A rank whose last calls were lost would seem never to have made them.
    found = [
        compare(logs, group.ranks - _silenced(history, group), until).divergence
        for group in groups_of(history, job)
        if group.attempt == history.roster.last_attempt(job, group.launch) and not group.is_ambiguous
        for logs in group.logs_by_backend()
    ]
    return min(filter(None, found), key=lambda each: each.time, default=None)


def _silenced(history: History, group: Group) -> set[int]:
    """The ranks that a signal ended before they could report their last calls."""
    heard = {each.process for each in history.of(CallsReported)}
    return {
        rank
        for rank, member in group.members.items()
        if not member.left and member.entered.process not in heard
        if (exit_ := history.roster.processes[member.entered.process].exit) and (exit_.status or 0) < 0
    }


def compare(logs: Mapping[int, CallLog], owing: Collection[int], until: float) -> Comparison:
    """Lines up the calls that a group's ranks made before a time. Those in `owing` had to make every one."""
    columns = {rank: _by_sequence(log, until) for rank, log in sorted(logs.items())}
    forms, is_nccl = next((log.forms, log.is_nccl) for log in logs.values())
    lengths = sorted(map(len, columns.values()))
    owed_from = min((len(columns.get(rank, ())) for rank in owing), default=math.inf)
    agreeing: set[tuple[int, ...]] = set()
    compared = 0
    for index, row in enumerate(zip_longest(*columns.values(), fillvalue=_UNSEEN)):
        seen = len(row) - row.count(_UNSEEN)
        compared += seen > 1
        if not seen or (row in agreeing and index < owed_from):
            continue
        made = {rank: forms[number] for rank, number in zip(columns, row, strict=True) if number != _UNSEEN}
        sides = _sides(made, is_nccl)
        if len(sides) > 1 or index >= owed_from:
            calls = {rank: logs[rank].call(logs[rank].index_of(index + 1) or 0) for rank in made}
            by_size = sorted(sides.items(), key=lambda item: len(item[1]))
            absent = sorted(rank for rank in owing if len(columns.get(rank, ())) <= index)
            named = {name: {rank: calls[rank] for rank in ranks} for name, ranks in by_size}
            return Comparison(Divergence(named, absent), compared, 0)
        agreeing.add(row)
    return Comparison(None, compared, (lengths[-2] if len(lengths) > 1 else 0) - compared)


def _by_sequence(log: CallLog, until: float) -> array[int]:
    count = bisect_right(log.times, until)
    column = array("i", [_UNSEEN]) * (log.sequences[count - 1] if count else 0)
    for sequence, number in zip(log.sequences[:count], log.form_numbers, strict=False):
        if sequence > 0:
            column[sequence - 1] = number
    return column


def _sides(made: dict[int, Form], is_nccl: bool) -> dict[str, list[int]]:
    """The ranks, by what their calls must have in common. A call joins the first side that it fits."""
    sides: list[dict[int, Form]] = []
    for rank, form in sorted(made.items(), key=lambda item: not item[1].options):
        fitting = (side for side in sides if all(_fits(form, other, is_nccl) for other in side.values()))
        if (side := next(fitting, None)) is None:
            sides.append(side := {})
        side[rank] = form
    tells_options = len({form.options for form in made.values() if form.options}) > 1
    named: dict[str, list[int]] = defaultdict(list)
    for side in sides:
        named[_signature(next(iter(side.values())), tells_options)] += sorted(side)
    return named


def _fits(one: Form, other: Form, is_nccl: bool) -> bool:
    """Calls from C++, such as DDP's, show no options. A rank with nothing to give may pass any empty tensor."""
    if one.operation != other.operation or (one.options and other.options and one.options != other.options):
        return False
    if "barrier" in one.operation or not (one.shapes and other.shapes):
        return True
    types = [{dtype for dtype, shape in zip(x.dtypes, x.shapes, strict=False) if 0 not in shape} for x in (one, other)]
    if all(types) and types[0] != types[1]:
        return False
    if _may_be_uneven(one.operation, is_nccl):
        return True
    pairs = zip(one.shapes, other.shapes, strict=False)
    return len(one.shapes) == len(other.shapes) and all(_are_alike(*pair, one.operation) for pair in pairs)


def _may_be_uneven(operation: str, is_nccl: bool) -> bool:
    if "all_gather" in operation or "reduce_scatter" in operation:
        return is_nccl and "_base" not in operation
    return any(word in operation for word in ("all_to_all", "scatter", "gather", "send", "recv"))


def _are_alike(one: list[int], other: list[int], operation: str) -> bool:
    """A number is as good as a tensor of one. What is only copied may arrive in a flat buffer."""
    sizes = [[size for size in shape if size != 1] for shape in (one, other)]
    is_flat = "reduce" not in operation and min(map(len, sizes)) == 1
    return sizes[0] == sizes[1] or (math.prod(one) == math.prod(other) and (is_flat or 0 in one))


def _signature(form: Form, with_options: bool) -> str:
    parts = [f"{dtype.lower()}{shape}" for dtype, shape in zip(form.dtypes, form.shapes, strict=False)]
    parts += [form.options] if with_options and form.options else []
    return f"{form.operation}({', '.join(parts)})" if parts and "barrier" not in form.operation else form.operation

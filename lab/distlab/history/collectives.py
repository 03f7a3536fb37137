"""Each process's collectives in each of its groups, whether they were recorded one by one or folded."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from distlab.history.history import History
from distlab.protocol.events import Collective, CollectivesFolded, Stack
from distlab.protocol.packing import unpack


class Form(NamedTuple):
    """A way to call a collective, from one line. The fields are those of a `Collective`."""

    operation: str
    shapes: list[list[int]]
    dtypes: list[str]
    options: str
    stack: Stack


@dataclass(eq=False)
class CallLog:
    """The calls of one process in one group, oldest first. It takes some 20 bytes for each."""

    process: str
    group: str
    membership: int
    forms: list[Form]
    times: array[float] = field(default_factory=lambda: array("d"))
    sequences: array[int] = field(default_factory=lambda: array("q"))
    form_numbers: array[int] = field(default_factory=lambda: array("i"))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def is_nccl(self) -> bool:
        return self.membership < 0

    def add(self, time: float, sequence: int, form_number: int) -> None:
        """Threads that share a group may record out of turn."""
        self.times.append(max(time, self.times[-1]) if self.times else time)
        self.sequences.append(max(sequence, self.sequences[-1]) if self.sequences else sequence)
        self.form_numbers.append(form_number)

    def index_of(self, sequence: int) -> int | None:
        index = bisect_left(self.sequences, sequence)
        return index if index < len(self) and self.sequences[index] == sequence else None

    def form(self, index: int) -> Form:
        return self.forms[self.form_numbers[index]]

    def call(self, index: int) -> Collective:
        return Collective(
            time=self.times[index],
            process=self.process,
            group=self.group,
            membership=self.membership,
            sequence=self.sequences[index],
            **self.form(index)._asdict(),
        )


_unpacked: WeakKeyDictionary[History, tuple[int, list[CallLog]]] = WeakKeyDictionary()
"""With the number of events that they were made from, since a running job's history grows."""


def call_logs(history: History) -> list[CallLog]:
    """They are worked out once and shared, so change none."""
    events = len(history.of(Collective)) + len(history.of(CollectivesFolded))
    if (known := _unpacked.get(history)) is None or known[0] != events:
        known = _unpacked[history] = events, _unpack_logs(history)
    return known[1]


def _unpack_logs(history: History) -> list[CallLog]:
    forms: list[Form] = []
    logs: dict[tuple[str, str, int], list[CallLog]] = defaultdict(list)

    def log_for(event: Collective | CollectivesFolded, sequence: int) -> CallLog:
        own = logs[event.process, event.group, event.membership]
        # With no membership, a group that was made again shows only in its count starting over.
        if not own or (not event.membership and sequence <= own[-1].sequences[-1]):
            own.append(CallLog(event.process, event.group, event.membership, forms))
        return own[-1]

    for call in history.of(Collective):
        log_for(call, call.sequence).add(call.time, call.sequence, len(forms))
        forms.append(Form(call.operation, call.shapes, call.dtypes, call.options, call.stack))
    numbers: dict[tuple[str, int], int] = {}
    for process, number, form in _folded_forms(history):
        numbers[process, number] = len(forms)
        forms.append(form)
    for folded in history.of(CollectivesFolded):
        sequences = list(unpack(folded.sequences))
        log, node = log_for(folded, sequences[0]), folded.node
        for offset, sequence, number in zip(unpack(folded.microseconds), sequences, unpack(folded.forms), strict=True):
            # The event that described a form may have been lost, which the history then says.
            if (known := numbers.get((folded.process, number))) is not None:
                log.add(history.drift.after(node, folded.time, offset / 1e6), sequence, known)
        if not log:
            logs[folded.process, folded.group, folded.membership].pop()
    return [log for own in logs.values() for log in own]


def _folded_forms(history: History) -> Iterator[tuple[str, int, Form]]:
    events = history.of(CollectivesFolded)
    stacks = {(each.process, number): stack for each in events for number, stack in each.new_stacks}
    for event in events:
        for number, operation, shapes, dtypes, options, place in event.new_forms:
            stack = stacks.get((event.process, place), [])
            yield event.process, number, Form(operation, shapes, dtypes, options, stack)

"""Turns the flight recorder's entries into events: one each for a process's first calls, and then one for many."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from distlab.probe.torch.flight_recorder import Entry, operation_of
from distlab.protocol.clocks import wall_clock_lead_ns
from distlab.protocol.events import CallForm, Collective, CollectivesFolded, Stack
from distlab.protocol.packing import pack
from distlab.protocol.stacks import trim_stack

UNFOLDED_CALLS = 500
# Shapes may never repeat. What is forgotten is described again if it does.
_FORMS_REMEMBERED = 10_000
_TENSORS_KEPT = 4


class Made(NamedTuple):
    """An entry, with what the recorder does not know."""

    entry: Entry
    membership: int
    options: str


class Folder:
    def __init__(self) -> None:
        self._unfolded = 0
        self._forms: dict[object, int] = {}
        self._stacks: dict[object, int] = {}
        self._form_count = 0

    def events(self, calls: list[Made]) -> list[Collective | CollectivesFolded]:
        lead_ns = wall_clock_lead_ns()
        plain = calls[: UNFOLDED_CALLS - self._unfolded]
        self._unfolded += len(plain)
        by_group: dict[tuple[str, int], list[Made]] = defaultdict(list)
        for call in calls[len(plain) :]:
            by_group[call.entry["process_group"][0], call.membership].append(call)
        return [
            *(_describe(call, lead_ns) for call in plain),
            *(self._fold(each, lead_ns) for each in by_group.values()),
        ]

    def _fold(self, calls: list[Made], lead_ns: int) -> CollectivesFolded:
        if len(self._forms) > _FORMS_REMEMBERED:
            self._forms.clear()
        new: list[CallForm] = []
        # One dump has one object for each distinct frame.
        places: dict[tuple[int, ...], int] = {}
        stacks: dict[int, Stack] = {}
        forms = []
        for entry, _, options in calls:
            frames = tuple(map(id, entry.get("frames", ())))
            if (place := places.get(frames)) is None:
                stack, known = _stack_of(entry), len(self._stacks)
                place = places[frames] = self._stacks.setdefault(repr(stack), known)
                stacks |= {place: stack} if place == known else {}
            shapes, dtypes = _tensors_of(entry)
            key = (entry["profiling_name"], options, place, *map(tuple, shapes), *dtypes)
            if (form := self._forms.get(key)) is None:
                form = self._forms[key] = self._form_count
                self._form_count += 1
                new.append([form, operation_of(entry), shapes, dtypes, options, place])
            forms.append(form)
        first = calls[0].entry
        return CollectivesFolded(
            time=(first["time_created_ns"] - lead_ns) / 1e9,
            group=str(first["process_group"][0]),
            membership=calls[0].membership,
            count=len(calls),
            new_stacks=[[place, stack] for place, stack in stacks.items()],
            new_forms=new,
            forms=pack(forms),
            sequences=pack([call.entry["collective_seq_id"] for call in calls]),
            microseconds=pack([(call.entry["time_created_ns"] - first["time_created_ns"]) // 1000 for call in calls]),
        )


def _stack_of(entry: Entry) -> Stack:
    frames = [[frame["filename"], frame["line"], frame["name"]] for frame in reversed(entry.get("frames", []))]
    return trim_stack([frame for frame in frames if "/distlab/probe/torch/" not in frame[0]])


def _tensors_of(entry: Entry) -> tuple[list[list[int]], list[str]]:
    """What a rank gives. One that gives nothing, as in a scatter, is known by what it expects."""
    side = "input" if entry["input_sizes"] else "output"
    return entry[f"{side}_sizes"][:_TENSORS_KEPT], entry[f"{side}_dtypes"][:_TENSORS_KEPT]


def _describe(call: Made, wall_clock_lead_ns: int) -> Collective:
    entry = call.entry
    shapes, dtypes = _tensors_of(entry)
    return Collective(
        time=(entry["time_created_ns"] - wall_clock_lead_ns) / 1e9,
        group=str(entry["process_group"][0]),
        sequence=entry["collective_seq_id"],
        operation=operation_of(entry),
        shapes=[list(shape) for shape in shapes],
        dtypes=list(dtypes),
        stack=_stack_of(entry),
        membership=call.membership,
        options=call.options,
    )

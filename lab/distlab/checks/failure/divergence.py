"""The first collective at which a job's ranks disagree."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, minority_ranks
from distlab.history.coverage import losses
from distlab.history.history import History
from distlab.protocol.events import Collective, GroupFormed

# In these, each rank may rightly pass other shapes.
_UNEVEN = ("all_to_all", "scatter", "gather", "send", "recv", "barrier")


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
    def operations(self) -> set[str]:
        return {call.operation for side in self.sides.values() for call in side.values()}

    def describe(self, history: History) -> str:
        parts = [
            f"{name_ranks(side)} called {signature}{at(history.source(next(iter(side.values())).stack))}"
            for signature, side in self.sides.items()
        ]
        parts += [f"{name_ranks(self.absent)} never got there"] if self.absent else []
        return f"the ranks first differ at collective {self.odd_call.sequence}: {'; '.join(parts)}"


def first_divergence(history: History, job: str, until: float = math.inf) -> Divergence | None:
    """A rank that made a call only after `until` counts as one that never got there."""
    if any(loss.cause != "overflow" for loss in losses(history, [Collective])):
        return None  # A rank whose last calls were lost would seem never to have made them.
    calls: dict[tuple[int, str, int], dict[int, Collective]] = defaultdict(dict)
    attempts: dict[int, int] = {}
    members: dict[tuple[int, str], set[int]] = defaultdict(set)
    for call in history.of(Collective):
        actor = history.actor(call)
        if actor.job == job and actor.rank is not None:
            if actor.launch not in attempts:
                attempts[actor.launch] = history.roster.last_attempt(job, actor.launch)
            if actor.attempt == attempts[actor.launch]:
                members[actor.launch, call.group].add(actor.rank)
                if call.time <= until:
                    calls[actor.launch, call.group, call.sequence][actor.rank] = call
    for formed in history.of(GroupFormed):
        actor = history.actor(formed)
        if actor.job == job and actor.attempt == attempts.get(actor.launch):
            members[actor.launch, formed.group].update(formed.ranks)
    last_call: dict[tuple[int, str, int], int] = defaultdict(int)
    for (launch, group, sequence), by_rank in calls.items():
        for rank in by_rank:
            last_call[launch, group, rank] = max(last_call[launch, group, rank], sequence)
    for (launch, group, sequence), by_rank in sorted(
        calls.items(), key=lambda item: min(c.time for c in item[1].values())
    ):
        sides: dict[str, dict[int, Collective]] = defaultdict(dict)
        for rank, call in by_rank.items():
            sides[_signature(call)][rank] = call
        absent = [rank for rank in members[launch, group] if last_call[launch, group, rank] < sequence]
        if len(sides) > 1 or absent:
            return Divergence(dict(sorted(sides.items(), key=lambda item: len(item[1]))), sorted(absent))
    return None


def _signature(call: Collective) -> str:
    is_even = call.operation.startswith(("all_gather", "reduce_scatter")) or not any(
        x in call.operation for x in _UNEVEN
    )
    tensors = [f"{dtype.lower()}{shape}" for dtype, shape in zip(call.dtypes, call.shapes, strict=False)]
    return f"{call.operation}({', '.join(tensors)})" if is_even else call.operation

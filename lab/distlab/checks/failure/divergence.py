"""The first collective at which a job's ranks disagree."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at
from distlab.history.coverage import losses
from distlab.history.history import History
from distlab.protocol.events import Collective

# In these, each rank may rightly pass other shapes.
_UNEVEN = ("all_to_all", "scatter", "gather", "send", "recv", "barrier")


def first_divergence(history: History, job: str) -> str | None:
    if any(loss.cause != "overflow" for loss in losses(history, [Collective])):
        return None  # A rank whose last calls were lost would seem never to have made them.
    calls: dict[tuple[int, str, int], dict[int, Collective]] = defaultdict(dict)
    attempts: dict[int, int] = {}
    for call in history.of(Collective):
        actor = history.actor(call)
        if actor.job == job and actor.rank is not None:
            if actor.launch not in attempts:
                attempts[actor.launch] = history.roster.last_attempt(job, actor.launch)
            if actor.attempt == attempts[actor.launch]:
                calls[actor.launch, call.group, call.sequence][actor.rank] = call
    members: dict[tuple[int, str], set[int]] = defaultdict(set)
    last_call: dict[tuple[int, str, int], int] = defaultdict(int)
    for (launch, group, sequence), by_rank in calls.items():
        members[launch, group].update(by_rank)
        for rank in by_rank:
            last_call[launch, group, rank] = max(last_call[launch, group, rank], sequence)
    for (launch, group, sequence), by_rank in sorted(
        calls.items(), key=lambda item: min(c.time for c in item[1].values())
    ):
        sides: dict[str, list[int]] = defaultdict(list)
        for rank, call in by_rank.items():
            sides[_signature(call)].append(rank)
        absent = [rank for rank in members[launch, group] if last_call[launch, group, rank] < sequence]
        if len(sides) > 1 or absent:
            parts = [
                f"{name_ranks(ranks)} called {signature}{at(history.source(by_rank[ranks[0]].stack))}"
                for signature, ranks in sorted(sides.items(), key=lambda item: len(item[1]))
            ]
            parts += [f"{name_ranks(absent)} never got there"] if absent else []
            return f"the ranks first differ at collective {sequence}: {'; '.join(parts)}"
    return None


def _signature(call: Collective) -> str:
    is_even = call.operation.startswith(("all_gather", "reduce_scatter")) or not any(
        x in call.operation for x in _UNEVEN
    )
    tensors = [f"{dtype.lower()}{shape}" for dtype, shape in zip(call.dtypes, call.shapes, strict=False)]
    return f"{call.operation}({', '.join(tensors)})" if is_even else call.operation

"""Reads the digests of DDP models that runs hold as events, from before the training probe wrote bulk data.

The events of one `model` number form a series. The first name the parameters, with their digests at the start. In
the later ones, `digests` has two entries: "*" holds the whole model's digest after each step since the last event,
and "#", if present, each parameter's digest after the last of them. A stack was sent only when it had changed.
"""

from __future__ import annotations

from collections import defaultdict

from distlab.history.history import History
from distlab.history.training.trainee import Look, Model, Tensor, Trainee
from distlab.protocol.events import ProcessEvent, Stack
from distlab.protocol.training import WIDTH, Step


class ReplicaDigest(ProcessEvent):
    model: int
    step: int
    digests: dict[str, str]
    final: bool = False
    stack: Stack = []


def older_trainees(history: History) -> list[Trainee]:
    """One for each series of each process."""
    series: dict[tuple[str, int], list[ReplicaDigest]] = defaultdict(list)
    holders: dict[int, set[int]] = defaultdict(set)
    details: dict[str, str] = {}
    for event in history.of(ReplicaDigest):
        if (rank := history.actor(event).rank) is not None:
            series[event.process, event.model].append(event)
            holders[event.model].add(rank)
    for events in series.values():
        whole = ""
        for event in events:
            whole = event.digests.get("*", "")[-WIDTH:] or whole
            if whole and "#" in event.digests:
                details[whole] = event.digests["#"]
    return [_trainee(history, each, tuple(sorted(holders[key[1]])), details) for key, each in series.items()]


def _trainee(history: History, events: list[ReplicaDigest], ranks: tuple[int, ...], details: dict[str, str]) -> Trainee:
    actor, step = history.actor(events[0]), events[0].step
    first = {name: digest for event in events if "*" not in event.digests for name, digest in event.digests.items()}
    model = Model(str(events[0].model), [Tensor(name, "trained", "ddp", ranks) for name in first])
    model.looks.append(Look("before", step, [], "".join(first.values())))
    trainee = Trainee(actor, events[0].process, actor.rank, model.signature, models=[model])
    stack: Stack = []
    for event in (each for each in events if "*" in each.digests):
        wholes, stack = event.digests["*"], event.stack or stack
        if step + len(wholes) // WIDTH != event.step:
            break  # An event was lost, and what follows cannot be lined up.
        for whole in (wholes[at : at + WIDTH] for at in range(0, len(wholes), WIDTH)):
            step += 1
            known = details.get(whole, "")
            model.looks.append(Look("after", step, stack, known + whole * (len(first) - len(known) // WIDTH)))
            trainee.steps.append(Step(number=step, time=event.time, site=0, optimizer=0))
        model.is_closed = event.final
    return trainee

"""`replicas: true`: a DDP model has the same parameters on every rank after every optimizer step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from distlab.base.words import name_ranks
from distlab.checks.base import Check, Outcome
from distlab.checks.naming_ranks import minority_ranks
from distlab.checks.training import replicas_probe
from distlab.checks.training.replicas_probe import WIDTH, ReplicaDigest
from distlab.history.history import History
from distlab.history.observations import Probe
from distlab.history.result import Finding
from distlab.history.runs import Runs
from distlab.protocol.events import Stack
from distlab.scenario.model.declarations import FindingKind, NoSettings


@dataclass
class _Replica:
    """One rank's copy of a model. Positions count its steps since the ranks last had to agree."""

    rank: int
    node: str
    start: int
    names: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    parameters: dict[int, str] = field(default_factory=dict)
    events: list[ReplicaDigest] = field(default_factory=list)
    complete: bool = False
    """Whether it is known to have taken no further step."""

    def add(self, event: ReplicaDigest) -> None:
        if "*" not in event.digests:
            self.names += event.digests
            return
        steps = _unpack(event.digests["*"])
        if self.start + len(self.steps) + len(steps) != event.step:
            return  # An event was lost, and what follows cannot be lined up.
        self.steps += steps
        self.events.append(event)
        if "#" in event.digests:
            self.parameters[len(self.steps)] = event.digests["#"]

    def reached(self, position: int) -> int | None:
        """Where it stood when the others were at a position, if that is known."""
        if position <= len(self.steps):
            return position
        return len(self.steps) if self.complete else None

    def digest(self, position: int) -> str | None:
        reached = self.reached(position)
        return None if reached is None else self.steps[reached - 1] if reached else "no step"

    def call_at(self, position: int) -> tuple[float, Stack]:
        stack: Stack = []
        for event in self.events:
            stack = event.stack or stack
            if event.step >= self.start + position:
                break
        return event.time, stack


class ReplicasCheck(Check):
    name = "replicas"
    description = "Checks that a DDP model's parameters stay the same on all ranks."
    kinds = (FindingKind("replica-drift", "what should be one model differs between ranks", moves_with_shape=True),)
    events = (ReplicaDigest,)

    def observe(self, settings: NoSettings) -> list[Probe]:
        return [Probe(replicas_probe)]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        history = runs.main.history
        outcome = Outcome()
        models = _replicas_by_model(history)
        drifts: dict[str, list[Finding]] = defaultdict(list)
        compared = 0
        for (job, *_), replicas in models.items():
            if len({replica.rank for replica in replicas}) < len(replicas):
                outcome.unknown.append(
                    f"job {job} ran several trainings with the same ranks at once, so its replicas could not "
                    "be told apart; run one at a time"
                )
            elif len(replicas) > 1:
                compared += sorted(len(replica.steps) for replica in replicas)[-2]
                if drift := _first_drift(history, job, replicas):
                    drifts[job].append(drift)
        # Drift spreads to other models and attempts, so only the first is a cause.
        outcome.findings = [min(found, key=lambda each: each.time or 0.0) for found in drifts.values()]
        if compared:
            outcome.summary = f"DDP replicas agreed after {compared} optimizer step{'s' * (compared != 1)}"
        elif not outcome.findings and not outcome.unknown:
            outcome.nothing_to_check = _why_nothing_was_compared(list(models.values()))
        return outcome


def _why_nothing_was_compared(models: list[list[_Replica]]) -> str:
    if not models:
        return (
            "no rank wrapped a model in DistributedDataParallel, so there were no replicas to compare; "
            "remove `replicas: true` if the job does not use DDP"
        )
    if all(len(replicas) == 1 for replicas in models):
        return "no DDP model was seen on more than one rank; run the job with two ranks or more"
    return "no torch.optim optimizer stepped a DDP model on two ranks; let the job run for at least one step"


def _replicas_by_model(history: History) -> dict[tuple[str, int, int, int], list[_Replica]]:
    models: dict[tuple[str, int, int, int], dict[str, _Replica]] = defaultdict(dict)
    for event in history.of(ReplicaDigest):
        actor = history.actor(event)
        if actor.rank is None:
            continue
        replicas = models[actor.job, actor.launch, actor.attempt, event.model]
        if event.process not in replicas:
            replicas[event.process] = _Replica(actor.rank, actor.node, event.step)
        replica = replicas[event.process]
        replica.add(event)
        if event.final and replica.start + len(replica.steps) == event.step:
            replica.complete = _stopped_by_choice(history, event)
    return {key: sorted(each.values(), key=lambda replica: replica.rank) for key, each in models.items()}


def _stopped_by_choice(history: History, last: ReplicaDigest) -> bool:
    """A rank that crashed or was stopped between the backward pass and the step has skipped nothing."""
    process = history.roster.processes[last.process]
    ending = history.ending(process.job)
    if process.raised:
        return False
    if ending and ending.how == "finished" and history.actor(last).attempt == _last_attempt(history, last):
        return True
    return bool(process.exit and process.exit.status == 0 and not process.exit.signalled_by)


def _last_attempt(history: History, event: ReplicaDigest) -> int:
    actor = history.actor(event)
    return history.roster.last_attempt(actor.job, actor.launch)


def _first_drift(history: History, job: str, replicas: list[_Replica]) -> Finding | None:
    for position in range(1, max(len(replica.steps) for replica in replicas) + 1):
        groups: dict[str, list[int]] = defaultdict(list)
        for replica in replicas:
            if (digest := replica.digest(position)) is not None:
                groups[digest].append(replica.rank)
        if len(groups) > 1 and (finding := _describe(history, job, replicas, position, groups)):
            return finding
    return None


def _describe(
    history: History, job: str, replicas: list[_Replica], position: int, groups: dict[str, list[int]]
) -> Finding | None:
    differing = _differing_parameters([each for each in replicas if each.digest(position)], position)
    if "no step" in groups and differing == []:
        return None  # The steps that the others took changed nothing.
    odd = minority_ranks(groups)
    others = sorted(rank for ranks in groups.values() for rank in ranks if rank not in odd)
    stepped = [replica for replica in replicas if len(replica.steps) >= position]
    witness = next((replica for replica in stepped if replica.rank in odd), stepped[0])
    time, stack = witness.call_at(position)
    source = history.source(stack)
    subject = f"parameter {differing[0]} differs" if differing else "the parameters differ"
    where = f"on {name_ranks(odd)} from {name_ranks(others)}" if others else f"between {name_ranks(odd)}"
    step = max(replica.start for replica in replicas) + position
    evidence = [f"{len(differing)} of {len(witness.names)} parameters differ"] if differing else []
    counts: dict[int, list[int]] = defaultdict(list)
    for replica in replicas:
        if replica.complete:
            counts[replica.start + len(replica.steps)].append(replica.rank)
    if len(counts) > 1:
        evidence += [f"{name_ranks(ranks)} took {count} steps in all" for count, ranks in sorted(counts.items())]
        fix = "call optimizer.step() on every rank or on none, by a condition on which all ranks agree"
    else:
        fix = (
            "run the forward pass through the DDP wrapper, not through .module, and make every change to "
            "parameters, gradients and the learning rate on all ranks alike"
        )
    return Finding(
        kind="replica-drift",
        job=job,
        ranks=odd,
        nodes=sorted({replica.node for replica in replicas if replica.rank in odd}),
        message=f"{subject} {where} after optimizer step {step}{f' at {source}' if source else ''}",
        source=source,
        evidence=evidence,
        fix=fix,
        time=time,
    )


def _differing_parameters(replicas: list[_Replica], position: int) -> list[str] | None:
    """Those that differ at a position or, if their digests were not sent then, when they next were."""
    for later in sorted({at for replica in replicas for at in replica.parameters if at >= position}):
        reached = [(replica, replica.reached(later)) for replica in replicas]
        packed = [replica.parameters[at] for replica, at in reached if at is not None and at in replica.parameters]
        if len(packed) == len(replicas):
            rows = zip(replicas[0].names, *map(_unpack, packed), strict=False)
            return [name for name, *digests in rows if len(set(digests)) > 1]
    return None


def _unpack(digests: str) -> list[str]:
    return [digests[at : at + WIDTH] for at in range(0, len(digests), WIDTH)]

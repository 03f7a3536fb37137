"""`replica-drift`: what should be one model differs between ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, minority_ranks, nodes_of
from distlab.checks.training.copies import (
    Chain,
    Copy,
    Parting,
    first_parting,
    first_unequal_use,
    keep_in_step,
    parting_of_whole,
    were_averaged,
)
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.training.trainee import Tensor, Trainee, pick
from distlab.scenario.model.declarations import FindingKind

REPLICA_DRIFT = FindingKind("replica-drift", "the ranks' copies of the model differ", moves_with_shape=True)
_MOST_CONFIRMED = 64
"""Tensors that are followed one by one, to confirm a difference."""


@dataclass
class Replicas:
    """Tensors of one role, of which several ranks should have equal copies."""

    training: Training
    places: list[int]
    copies: list[Copy]

    def __post_init__(self) -> None:
        self._history = self.training.run.history
        self.tensors = self.copies[0].model.tensors
        self.role = self.tensors[self.places[0]].role
        self._keep_in_step = keep_in_step(self.copies, self.places)

    @cached_property
    def _chains(self) -> list[Chain]:
        return self._chains_of(self.places)

    @cached_property
    def steps(self) -> int:
        """Those that at least two ranks took."""
        return sorted(sum(look.moment == "after" for look in copy.model.looks) for copy in self.copies)[-2]

    @property
    def are_averaged(self) -> bool:
        """As by local SGD, under which copies differ in between."""
        told = any(what == "weights" for copy in self.copies for what, _ in copy.trainee.shared)
        if told or self._keep_in_step:
            return told
        return any(were_averaged(self._chains[0], other) for other in self._chains[1:])

    def _chains_of(self, places: list[int]) -> list[Chain]:
        return [Chain(copy, places) for copy in self.copies]

    def drift(self) -> Finding | None:
        if self.are_averaged and self.role != "frozen":
            return None
        if not self._keep_in_step and (parting := first_parting(self._chains)):
            # Parts of a model can be averaged in turn, so that the whole never agrees.
            differing = self._differing(parting)
            if any(first_parting(self._chains_of([place])) for place in differing[:_MOST_CONFIRMED]):
                return self._describe(parting, differing)
        if self.role != "trained":
            return None
        if parting := parting_of_whole(self.copies, self.places):
            return self._describe(parting, self._differing(parting), is_exact=False)
        return self._unequal_use()

    def _differing(self, parting: Parting) -> list[int]:
        digests = [state.digest if state else chain.trained[-1].digest for (chain, state), *_ in parting.sides.values()]
        return [place for n, place in enumerate(self.places) if len({pick(each, [n]) for each in digests}) > 1]

    def _finding(self, message: str, blamed: list[Trainee], source: str | None) -> Finding:
        finding = Finding(kind=REPLICA_DRIFT.name, message=message, job=self.training.job, source=source)
        finding.ranks, finding.nodes = ranks_of(blamed), nodes_of(each.actor for each in blamed)
        return finding

    def _describe(self, parting: Parting, differing: list[int], is_exact: bool = True) -> Finding:
        members = [(chain.copy.trainee, state) for side in parting.sides.values() for chain, state in side]
        odd = minority_ranks({key: ranks_of(c.copy.trainee for c, _ in side) for key, side in parting.sides.items()})
        blamed = [trainee for trainee, _ in members if trainee.actor.rank in odd]
        others = ranks_of(trainee for trainee, _ in members if trainee not in blamed)
        states = [state for trainee, state in members if state and trainee in blamed] or parting.states
        state = states[0]._replace(step=max(each.step for each in parting.states))
        source = self._history.source(state.stack or self._chains[0].trained[-1].stack)
        where = f"on {name_ranks(odd)} from {name_ranks(others)}" if others else f"between {name_ranks(odd)}"
        when = "before" if state.is_before else "after" if is_exact else "by"
        tensor = self.tensors[differing[0]]
        cause, fix = self._cause(tensor, state.step, state.digest == self._first_digest(blamed[0]))
        message = f"{tensor} differs {where} {when} optimizer step {state.step}{at(source)}"
        finding = self._finding(f"{message}; {cause}" if cause else message, blamed, source)
        noun = "parameters" if self.role in ("trained", "frozen") else "buffers"
        finding.evidence = [f"{len(differing)} of {len(self.places)} {noun} differ"]
        if len(counts := self._step_counts()) > 1:
            finding.evidence += [f"{name_ranks(ranks)} took {count} steps in all" for count, ranks in counts]
        finding.fix, finding.time = fix, blamed[0].time_of(state.step)
        return finding

    def _first_digest(self, trainee: Trainee) -> str:
        return next(chain.trained[0].digest for chain in self._chains if chain.copy.trainee is trainee)

    def _step_counts(self) -> list[tuple[int, list[int]]]:
        counts: dict[int, list[Trainee]] = defaultdict(list)
        for copy in (each for each in self.copies if each.is_complete):
            counts[len(copy.trainee.steps)].append(copy.trainee)
        return [(count, ranks_of(trainees)) for count, trainees in sorted(counts.items())]

    def _cause(self, tensor: Tensor, step: int, is_from_the_start: bool) -> tuple[str | None, str]:
        """What the job did that explains it, if anything, and the fix."""
        if tensor.role in ("table", "statistic"):
            fix = "update it from all ranks' batches with an all_reduce, or let DDP broadcast its buffers"
            return "nothing keeps it equal", fix
        if tensor.keeper == "added":
            fix = "finish building the model before it is wrapped in DistributedDataParallel"
            return "it was added after DDP had wrapped the model", fix
        if tensor.keeper == "none" and not self.training.averages_gradients(self.copies[0].trainee):
            fix = (
                "wrap the model in DistributedDataParallel, or all_reduce its gradients; "
                "if each rank is meant to train a model of its own, use --skip replicas"
            )
            return "the ranks never average their gradients", fix
        if tensor.keeper == "none" and any(
            t.keeper != "none" for m in self.copies[0].trainee.models for t in m.tensors
        ):
            return "it lies outside the wrapped model", "make it part of the wrapped model, or wrap it too"
        if is_from_the_start and tensor.keeper == "ddp":
            fix = "load or initialise the weights before wrapping, or change them alike on every rank"
            return "it was changed after DDP had made it equal", fix
        if is_from_the_start:
            fix = "give all ranks the same first weights: load them before wrapping, or broadcast rank 0's"
            return "the ranks began with different weights", fix
        if len(self._step_counts()) > 1:
            return None, "call optimizer.step() on every rank or on none, by a condition on which all ranks agree"
        rates = {taken.learning_rate for copy in self.copies if (taken := copy.trainee.step(step))}
        if len(rates) > 1 and None not in rates:
            fix = "give every rank the same learning rate, and step the scheduler on all of them with the same values"
            return f"their learning rates were {' and '.join(f'{each:g}' for each in sorted(filter(None, rates)))}", fix
        if tensor.keeper == "none":
            return None, "all_reduce the gradient of every parameter, and change it alike on all ranks after that"
        return None, (
            "run the forward pass through the DDP wrapper, not through .module, and make every change to "
            "parameters, gradients and the learning rate on all ranks alike"
        )

    def _unequal_use(self) -> Finding | None:
        if (use := first_unequal_use(self.copies, self.places)) is None:
            return None
        used = pick(use.look.digests, self.places)
        place = next(place for n, place in enumerate(self.places) if pick(used, [n]) != pick(use.base, [n]))
        blamed, source = [copy.trainee for copy in use.changed], self._history.source(use.look.stack)
        others = name_ranks(ranks_of(copy.trainee for copy in use.unchanged))
        message = (
            f"{name_ranks(ranks_of(blamed))} changed {self.tensors[place]} after optimizer step {use.look.step}, "
            f"and then ran the model{at(source)} as {others} did with the weights that training had left"
        )
        finding = self._finding(message, blamed, source)
        finding.fix = "load the checkpoint on every rank, or broadcast the weights, before the ranks use the model"
        finding.time = blamed[0].time_of(use.look.step)
        return finding


def replicas_in(training: Training) -> Iterator[Replicas]:
    found: dict[object, tuple[list[int], list[Copy]]] = {}
    for trainee in training.trainees:
        ordinals, has_stopped = Counter[str](), _stopped_by_choice(training.run.history, trainee)
        for model in (each for each in trainee.models if each.looks):
            ordinals[model.signature] += 1
            places: dict[tuple[object, ...], list[int]] = defaultdict(list)
            holders = {(t.keeper, t.ranks): t for t in model.tensors}
            ranks = {key: training.holders(trainee, model, tensor) for key, tensor in holders.items()}
            for place, tensor in enumerate(model.tensors):
                if len(own := ranks[tensor.keeper, tensor.ranks]) > 1 and tensor.role != "norm":
                    places[model.signature, ordinals[model.signature], tensor.role, tensor.keeper, own].append(place)
            for key, alike in places.items():
                copy = Copy(trainee, model, model.is_closed and has_stopped)
                found.setdefault((key, tuple(alike)), (alike, []))[1].append(copy)
    return (Replicas(training, places, copies) for places, copies in found.values() if len(copies) > 1)


def _stopped_by_choice(history: History, trainee: Trainee) -> bool:
    """A rank that crashed or was stopped between the backward pass and the step has skipped nothing."""
    process, actor = history.roster.processes[trainee.process], trainee.actor
    ending = history.ending(process.job)
    if process.raised:
        return False
    if ending and ending.how == "finished" and actor.attempt == history.roster.last_attempt(actor.job, actor.launch):
        return True
    return bool(process.exit and process.exit.status == 0 and not process.exit.signalled_by)

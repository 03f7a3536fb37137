"""`split-leak`: a rank evaluated samples that it holds out and another rank trains on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, nodes_of
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.result import Finding
from distlab.history.training.counting import are_disjoint
from distlab.history.training.identity import read_one_dataset
from distlab.history.training.trainee import Pass, Trainee
from distlab.protocol.events import Stack
from distlab.scenario.model.declarations import FindingKind

SPLIT_LEAK = FindingKind("split-leak", "one rank validates on samples that another trains on", moves_with_shape=True)
_SURPRISE_BITS = 11


@dataclass
class _Split:
    """One rank's, under some way of telling samples apart."""

    trainee: Trainee
    trained: set[int]
    evaluated: set[int]
    stack: Stack
    is_held_out: bool = False
    """The job's own split says that the rank never trains on them."""
    is_at_the_split: bool = False
    """Whether the stack is that of the split, and not of the evaluation."""


def split_leaks(training: Training) -> Iterator[Finding]:
    for splits in (*_splits_of_loaders(training), *_splits_of_inputs(training)):
        if finding := _leak(training, splits):
            yield finding
            return


def _splits_of_loaders(training: Training) -> Iterator[list[_Split]]:
    by_loader: dict[str, dict[Trainee, list[Pass]]] = defaultdict(lambda: defaultdict(list))
    for trainee in training.trainees:
        for each in trainee.passes_for("evaluation"):
            by_loader[repr(each.loader)][trainee].append(each)
    trained = {each: each.passes_for("training") for each in training.trainees}
    first, *others = trained.values()
    is_one_dataset = bool(by_loader and first) and all(each and read_one_dataset(first, each) for each in others)
    for evaluated in by_loader.values():
        held_out = [each for passes in evaluated.values() for each in passes]
        # Another view of the same files, with other transforms, has the same labels at the same indices.
        by_index = is_one_dataset and _have_the_same_labels(
            [p for passes in trained.values() for p in passes], held_out
        )
        name = "indices" if by_index else "samples"
        trained_on = [getattr(each, name) for passes in trained.values() for each in passes]
        if are_disjoint(trained_on, [getattr(each, name) for each in held_out]):
            continue
        yield [
            _Split(
                trainee,
                {sample for each in trained[trainee] for sample in getattr(each, name)},
                {sample for each in evaluated.get(trainee, ()) for sample in getattr(each, name)},
                held_out[0].split or held_out[0].loader,
                by_index and all(each.facts.is_held_out for each in held_out),
                bool(held_out[0].split),
            )
            for trainee in training.trainees
        ]


def _have_the_same_labels(trained: list[Pass], evaluated: list[Pass]) -> bool:
    if not all(each.has_indices for each in evaluated):
        return False
    if {each.facts.fingerprint for each in evaluated} == {trained[0].facts.fingerprint}:
        return read_one_dataset(trained, evaluated)
    wanted = {index for each in evaluated for index in each.indices}
    labels = {i: label for p in trained for i, label in zip(p.indices, p.labels, strict=True) if i in wanted}
    pairs = {(labels[i], label) for p in evaluated for i, label in zip(p.indices, p.labels, strict=True) if i in labels}
    return len(pairs) > 1 and all(one == other for one, other in pairs)


def _splits_of_inputs(training: Training) -> Iterator[list[_Split]]:
    """For a job that trains or evaluates with no loader."""
    if all(each.passes_for("training") for each in training.trainees) and any(
        each.passes_for("evaluation") for each in training.trainees
    ):
        return
    trained_on = [each.trained_inputs.all_rows for each in training.trainees]
    if are_disjoint(trained_on, [each.evaluated_inputs.all_rows for each in training.trainees]):
        return
    stacks = {repr(given.stack): given.stack for each in training.trainees for given in each.evaluated_inputs}
    trained = {each: set(each.trained_inputs.all_rows) for each in training.trainees}
    for stack in stacks.values():
        yield [
            _Split(
                each,
                rows,
                {row for given in each.evaluated_inputs if given.stack == stack for row in given.rows},
                stack,
            )
            for each, rows in trained.items()
        ]


def _surprise(own: int, others: int, own_share: float) -> float:
    """In bits: how unlikely it is that so few of a sample of the training data are a rank's own."""
    parts = ((own, own_share), (others, 1 - own_share))
    return sum(count * math.log2(count / (own + others) / share) for count, share in parts if count)


def _leak(training: Training, splits: list[_Split]) -> Finding | None:
    """A rank that evaluates on training data by design meets its own samples too. One that holds them out does not."""
    leaks: list[tuple[_Split, set[int], list[Trainee]]] = []
    bits, share_training_data = 0.0, False
    for split in (each for each in splits if each.evaluated and each.trained):
        peers = [
            each for each in splits if each is not split and training.are_data_parallel(split.trainee, each.trainee)
        ]
        others = set[int]().union(*(each.trained for each in peers))
        own, leaked = len(split.evaluated & split.trained), (split.evaluated & others) - split.trained
        own_share = len(split.trained) / len(split.trained | others)
        # A few may be equal rows.
        if own > own_share * (own + len(leaked)) / 4:
            return None
        if leaked:
            leaks.append((split, leaked, [each.trainee for each in peers if not each.trained.isdisjoint(leaked)]))
            bits += math.inf if split.is_held_out else _surprise(own, len(leaked), own_share)
            share_training_data |= len(split.trained & others) > len(splits)
    # Splits that differ show on several ranks, or in training. Otherwise one rank looked at another's shard.
    if bits < _SURPRISE_BITS or not (len(leaks) > 1 or share_training_data or leaks[0][0].is_held_out):
        return None
    source = training.run.history.source(leaks[0][0].stack)
    first, *rest = (
        f"{name_ranks(ranks_of([split.trainee]))} evaluated {len(split.evaluated):,} samples that it holds out, "
        f"and {name_ranks(ranks_of(peers))} trained on {len(leaked):,} of them"
        for split, leaked, peers in leaks
    )
    blamed = [split.trainee for split, _, _ in leaks]
    what = f"the data{at(source)}" if leaks[0][0].is_at_the_split else f"the data that is evaluated{at(source)}"
    finding = Finding(kind=SPLIT_LEAK.name, message=f"{first}; the ranks split {what} in different ways")
    finding.job, finding.source, finding.evidence = training.job, source, rest
    finding.ranks, finding.nodes = ranks_of(blamed), nodes_of(each.actor for each in blamed)
    finding.fix = "split with a generator that has the same seed on every rank, as in torch.Generator().manual_seed(0)"
    finding.time = blamed[0].time_of(1)
    return finding

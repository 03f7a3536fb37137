"""`duplicate-data` between a loader's workers, and between ranks that have no loader."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, pairwise

from distlab.base.words import counted
from distlab.checks.naming_ranks import at
from distlab.checks.training.duplicates import SPLIT_A_STREAM, circles_of, duplicate_finding, name_circle, shared_count
from distlab.checks.training.overlap import (
    fall_into_lockstep,
    have_one_sequence_of_labels,
    in_lockstep,
    overlap_in_streams,
)
from distlab.checks.training.teams import Training
from distlab.history.result import Finding
from distlab.history.training.counting import count_different
from distlab.history.training.rounds import Round
from distlab.history.training.trainee import Pass, Trainee
from distlab.protocol.events import Stack

_SEED_EACH_WORKER = "return the sample that the index names, or seed the dataset's generator anew in each worker"


def between_workers(training: Training, rounds: list[Round]) -> Iterator[Finding]:
    reported: set[str] = set()
    for each in rounds:
        found = {trainee: streams for trainee, p in each.passes.items() if (streams := _duplicated_streams(p))}
        if not found or (loader := repr(each.passes[first := next(iter(found))].loader)) in reported:
            continue
        reported.add(loader)
        of_pass, streams = each.passes[first], found[first]
        source, is_a_stream = training.run.history.source(of_pass.loader), of_pass.facts.is_iterable
        shared = counted(shared_count(streams) or min(map(len, streams)), "sample")
        cause = "is not split by worker" if is_a_stream else "draws the same random numbers in each"
        message = (
            f"{len(streams)} workers of {first.actor} gave the same {shared} in pass {each.number}; "
            f"the {'stream' if is_a_stream else 'dataset'} of the loader{at(source)} {cause}"
        )
        finding = duplicate_finding(training, message, list(found), of_pass.first_step)
        finding.source, finding.fix = source, SPLIT_A_STREAM if is_a_stream else _SEED_EACH_WORKER
        yield finding


def _by_worker(of_pass: Pass, values: array[int]) -> dict[int | None, array[int]]:
    by_worker: dict[int | None, array[int]] = defaultdict(lambda: array(values.typecode))
    for worker, (start, end) in zip(of_pass.workers, pairwise(chain([0], of_pass.batch_ends)), strict=True):
        by_worker[worker] += values[start:end]
    return by_worker


def _duplicated_streams(of_pass: Pass) -> list[Sequence[int]]:
    if len(set(of_pass.workers)) < 2:
        return []
    samples, labels, indices = (
        _by_worker(of_pass, each) for each in (of_pass.samples, of_pass.labels, of_pass.indices)
    )

    def are_alike(one: int | None, other: int | None) -> bool:
        own, others = samples[one], samples[other]
        if of_pass.facts.is_iterable:
            return overlap_in_streams(own, others, len(samples)) or have_one_sequence_of_labels(
                labels[one], labels[other]
            )
        # Otherwise equal rows lie side by side, or the dataset is one batch over and over.
        is_mixed = of_pass.facts.shuffles or 1 < of_pass.batch_ends[0] < count_different([own])
        return is_mixed and indices[one][:1] != indices[other][:1] and in_lockstep(own, others)

    return [
        samples[each] for each in {worker for pair in combinations(samples, 2) if are_alike(*pair) for worker in pair}
    ]


def without_loaders(training: Training) -> Iterator[Finding]:
    """Every call must agree, since noise or a fixed grid is an input too."""
    streams: dict[Trainee, dict[str, array[int]]] = {}
    for trainee in (each for each in training.trainees if each.trained_inputs):
        streams[trainee] = defaultdict(lambda: array("Q"))
        for given in trainee.trained_inputs:
            streams[trainee][repr(given.stack)].extend(given.rows)
    pairs = [
        (one, other)
        for (one, own), (other, others) in combinations(streams.items(), 2)
        if training.are_data_parallel(one, other) and own.keys() == others.keys()
        if all(_overlap(own[site], others[site], len(streams)) for site in own)
        if not _have_other_targets(one, other)
    ]
    if not pairs:
        return
    circles = circles_of(pairs)
    first = circles[0][0].trained_inputs[0]
    source, rows = training.run.history.source(first.stack), [streams[t][repr(first.stack)] for t in circles[0]]
    how = "the same batches" if in_lockstep(*rows[:2]) else "overlapping data"
    if (start := fall_into_lockstep(*rows[:2])) and not overlap_in_streams(rows[0], rows[1], len(streams)):
        how = f"the same batches, beginning with step {_step_of_row(circles[0][0], first.stack, start)},"
    message = (
        f"{name_circle(circles[0])} trained on the same {counted(shared_count(rows), 'sample')}; "
        f"the model{at(source)} was given {how} {'on both' if len(rows) == 2 else 'on each'}"
    )
    finding = duplicate_finding(training, message, [each for circle in circles for each in circle], first.step)
    finding.source, finding.evidence = source, [f"so did {name_circle(each)}" for each in circles[1:]]
    finding.fix = "give each rank its own share of the data, or seed the draws of batches with the global rank"
    yield finding


def _overlap(one: Sequence[int], other: Sequence[int], ranks: int) -> bool:
    return overlap_in_streams(one, other, ranks) or fall_into_lockstep(one, other) is not None


def _step_of_row(trainee: Trainee, stack: Stack, place: int) -> int:
    """The optimizer step that a row went into, by its place among those given at one line."""
    for given in (each for each in trainee.trained_inputs if each.stack == stack):
        if (place := place - len(given.rows)) < 0:
            break
    return given.step + 1


def _have_other_targets(one: Trainee, other: Trainee) -> bool:
    """The same output gave another loss. So may an input that is the same at every step, as a whole graph is."""
    unequal = ((a, b) for a, b in zip(one.losses, other.losses, strict=False) if repr(a.value) != repr(b.value))
    is_fixed = _has_fixed_inputs(one)
    return any(is_fixed or (a.output and a.output == b.output) for a, b in unequal)


def _has_fixed_inputs(trainee: Trainee) -> bool:
    inputs, firsts = trainee.trained_inputs, dict[str, Sequence[int]]()
    return inputs[0].step < inputs[-1].step and all(
        firsts.setdefault(repr(each.stack), each.rows) == each.rows for each in inputs
    )

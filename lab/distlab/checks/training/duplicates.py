"""`duplicate-data` between the loaders of data-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

from distlab.base.words import counted, name_ranks
from distlab.checks.naming_ranks import at, nodes_of
from distlab.checks.training.excuses import is_padding, is_repeated_on_purpose, take_their_own_slices
from distlab.checks.training.overlap import (
    have_one_sequence_of_labels,
    in_lockstep,
    overlap_beyond_chance,
    overlap_in_streams,
)
from distlab.checks.training.teams import Training, joined, ranks_of
from distlab.history.result import Finding
from distlab.history.training.counting import are_disjoint, in_several
from distlab.history.training.identity import read_one_dataset
from distlab.history.training.rounds import Round
from distlab.history.training.trainee import Pass, Trainee
from distlab.scenario.model.declarations import FindingKind

DUPLICATE_DATA = FindingKind("duplicate-data", "ranks or workers trained on the same samples", moves_with_shape=True)
SPLIT_A_STREAM = "in the dataset's __iter__, keep only the samples of this rank and of this worker (get_worker_info)"


def duplicate_finding(training: Training, message: str, blamed: Sequence[Trainee], step: int) -> Finding:
    finding = Finding(kind=DUPLICATE_DATA.name, message=message, job=training.job, ranks=ranks_of(blamed))
    finding.nodes, finding.time = nodes_of(each.actor for each in blamed), blamed[0].time_of(step + 1)
    return finding


def name_circle(trainees: Sequence[Trainee]) -> str:
    ranks = ranks_of(trainees)
    return f"ranks {ranks[0]} and {ranks[1]}" if len(ranks) == 2 else name_ranks(ranks)


def circles_of(pairs: Sequence[tuple[Trainee, Trainee]]) -> list[list[Trainee]]:
    return sorted((sorted(each, key=lambda trainee: trainee.rank or 0) for each in joined(pairs)), key=ranks_of)


def shared_count(streams: Sequence[Sequence[int]]) -> int:
    return sum(1 for _ in in_several(*([each] for each in streams)))


def between_ranks(training: Training, rounds: list[Round]) -> Iterator[tuple[Finding, bool]]:
    """Each finding with whether the ranks did take their own shares, of datasets or orders that differ."""
    comparisons = sum(len(each.passes) ** 2 // 2 for each in rounds)
    reported: set[str] = set()
    for each in rounds:
        loader = repr(next(iter(each.passes.values())).loader)
        if loader in reported or not _may_overlap(list(each.passes.values())):
            continue
        pairs = [
            (one, other)
            for one, other in combinations(each.passes, 2)
            if training.are_data_parallel(one, other) and _are_duplicates(each, one, other, comparisons)
        ]
        if pairs:
            reported.add(loader)
            one, other = (each.passes[trainee] for trainee in pairs[0])
            is_split = one.facts.told_rank != other.facts.told_rank or one.facts.size != len(one.samples)
            yield _describe(training, each, circles_of(pairs)), is_split and not in_lockstep(one.samples, other.samples)


def _may_overlap(passes: list[Pass]) -> bool:
    kinds = ([each.samples for each in passes], [each.indices for each in passes])
    return passes[0].facts.is_iterable or any(shared_count(streams) for streams in kinds)


def _are_duplicates(of_round: Round, one: Trainee, other: Trainee, comparisons: int) -> bool:
    a, b, ranks = of_round.passes[one], of_round.passes[other], len(of_round.passes)
    if a.last_step < b.first_step or b.last_step < a.first_step or all(x == a.samples[0] for x in a.samples):
        return False
    if are_disjoint([a.samples], [b.samples]) and are_disjoint([a.indices], [b.indices]):
        return a.facts.is_iterable and have_one_sequence_of_labels(a.labels, b.labels)
    by_index = read_one_dataset([a], [b])
    own, others = (a.indices, b.indices) if by_index else (a.samples, b.samples)
    if in_lockstep(a.samples, b.samples) and a.has_indices and a.indices != b.indices[: len(a.indices)]:
        # Either the dataset ignores the index and draws with one seed, or equal rows lie side by side.
        is_lockstep = is_duplicate = a.facts.shuffles or in_lockstep(a.indices, b.indices)
    elif is_lockstep := in_lockstep(own, others):
        is_duplicate = True
    elif a.facts.drawing == "independent" or is_padding(a, b, own, others):
        is_duplicate = False
    elif not a.has_indices:
        is_duplicate = overlap_in_streams(own, others, ranks)
    elif by_index and a.facts.drawing == "once":
        is_duplicate = not set(own).isdisjoint(others)
    else:
        is_duplicate = overlap_beyond_chance(own, others, comparisons)
    return (
        is_duplicate
        and not is_repeated_on_purpose(a, b, is_lockstep)
        and not take_their_own_slices((one, a), (other, b), is_lockstep, ranks)
    )


def _describe(training: Training, of_round: Round, circles: list[list[Trainee]]) -> Finding:
    history, passes = training.run.history, [of_round.passes[each] for each in circles[0]]
    first, by_index = passes[0], read_one_dataset(passes[:1], passes[1:])
    if by_index and set(first.indices).isdisjoint(passes[1].indices):
        by_index = False

    def sentence(circle: list[Trainee]) -> str:
        streams = [of_round.passes[each].indices if by_index else of_round.passes[each].samples for each in circle]
        # Augmented samples of a stream are known only by their labels.
        shared = shared_count(streams) or min(map(len, streams))
        return f"{name_circle(circle)} trained on the same {counted(shared, 'sample')}"

    message = f"{sentence(circles[0])} in pass {of_round.number}"
    team = [p for trainee, p in of_round.passes.items() if trainee.rank in training.team_of(circles[0][0])]
    size = first.facts.size or 0
    if by_index and all(p.is_finished or len(p.samples) * (p.facts.told_world or 1) >= size for p in team):
        if (unseen := size - len({index for each in team for index in each.indices})) > 0:
            message += f", and {unseen:,} of {size:,} were never seen"
    source = history.source(first.sampler or first.loader)
    cause, fix = _cause(passes, source, len(team))
    finding = duplicate_finding(
        training, f"{message}; {cause}", [each for c in circles for each in c], first.first_step
    )
    finding.source, finding.fix, finding.evidence = source, fix, [sentence(each) for each in circles[1:]]
    return finding


def _cause(passes: list[Pass], source: str | None, ranks: int) -> tuple[str, str]:
    first, told = passes[0], {each.facts.told_rank for each in passes}
    on_all = "on both" if len(passes) == 2 else "on each"
    sampler = f"the sampler{at(source)}" if first.sampler else f"the {first.facts.sampler} of the loader{at(source)}"
    if first.facts.is_iterable:
        return f"the stream of the loader{at(source)} is not split by rank", SPLIT_A_STREAM
    if len(told) == 1 and None not in told:
        fix = "give the sampler the global rank and the world size, after the process group exists"
        return f"{sampler} was given rank {told.pop()} {on_all}", fix
    if first.facts.drawing == "independent":
        fix = "seed the sampler's generator with the rank, or split its draws among the ranks"
        return f"{sampler} has the same seed {on_all}", fix
    if None in told and len({each.facts.fingerprint for each in passes}) == 1 and not first.facts.is_held_out:
        fix = "give the loader a DistributedSampler, and call its set_epoch before each pass"
        return f"the loader{at(source)} does not split its dataset among the ranks", fix
    if None in told:
        fix = "split the data by the global rank, from one order that is the same on every rank"
        return f"the ranks' shares for the loader{at(source)} overlap", fix
    if (first.facts.told_world or ranks) < ranks:
        return f"{sampler} was told of {first.facts.told_world} ranks, not {ranks}", "give it the world size"
    if in_lockstep(first.samples, passes[1].samples):
        fix = "return the sample that the index names, or seed the dataset's random numbers with the rank"
        return f"the dataset behind {sampler} gave the same samples for different indices", fix
    fix = "give the sampler the same seed and epoch on every rank, and build the dataset in the same order on each"
    return f"{sampler} split an order that differs from rank to rank", fix

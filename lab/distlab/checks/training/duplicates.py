"""`duplicate-data`: data-parallel ranks, or one loader's workers, trained on the same samples in one pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from distlab.base.words import counted, name_ranks
from distlab.checks.naming_ranks import at, nodes_of
from distlab.checks.training.excuses import is_padding, is_repeated_on_purpose, take_their_own_slices
from distlab.checks.training.identity import read_one_dataset
from distlab.checks.training.overlap import in_lockstep, overlap_beyond_chance, overlap_in_streams
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.result import Finding
from distlab.history.training.trainee import Pass, Trainee
from distlab.scenario.model.declarations import FindingKind

DUPLICATE_DATA = FindingKind("duplicate-data", "ranks or workers trained on the same samples", moves_with_shape=True)
_SPLIT_A_STREAM = "in the dataset's __iter__, keep only the samples of this rank and of this worker (get_worker_info)"


@dataclass
class Round:
    """One pass of one loader, on each rank that made it."""

    number: int
    passes: dict[Trainee, Pass]

    @property
    def has_no_repeats(self) -> bool:
        passes = list(self.passes.values())
        return sum(len(each.samples) for each in passes) == len({s for each in passes for s in identities(each)})


def identities(of_pass: Pass) -> Iterator[object]:
    """For counting."""
    if of_pass.has_indices:
        return ((of_pass.facts.fingerprint, index) for index in of_pass.indices)
    return iter(of_pass.samples)


def rounds_of(training: Training, use: str = "training") -> list[Round]:
    rounds: dict[tuple[str, int], Round] = {}
    for trainee in training.trainees:
        numbers = Counter[str]()
        for each in trainee.passes_for(use):
            numbers[loader := repr(each.loader)] += 1
            rounds.setdefault((loader, numbers[loader]), Round(numbers[loader], {})).passes[trainee] = each
    return list(rounds.values())


def _finding(training: Training, message: str, blamed: Sequence[Trainee], step: int) -> Finding:
    finding = Finding(kind=DUPLICATE_DATA.name, message=message, job=training.job, ranks=ranks_of(blamed))
    finding.nodes, finding.time = nodes_of(each.actor for each in blamed), blamed[0].time_of(step + 1)
    return finding


def _both(trainees: Sequence[Trainee]) -> str:
    ranks = ranks_of(trainees)
    return f"ranks {ranks[0]} and {ranks[1]}" if len(ranks) == 2 else name_ranks(ranks)


def _circles(pairs: Sequence[tuple[Trainee, Trainee]]) -> list[list[Trainee]]:
    circles: list[set[Trainee]] = []
    for pair in pairs:
        touched = [each for each in circles if not each.isdisjoint(pair)]
        circles = [each for each in circles if each not in touched] + [set(pair).union(*touched)]
    return sorted((sorted(each, key=lambda t: t.rank or 0) for each in circles), key=ranks_of)


def _shared_count(streams: Sequence[Sequence[int]]) -> int:
    return sum(count > 1 for count in Counter(sample for each in streams for sample in set(each)).values())


# Between ranks that have loaders.


def between_ranks(training: Training, rounds: list[Round]) -> Iterator[Finding]:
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
            yield _describe(training, each, _circles(pairs))


def _may_overlap(passes: list[Pass]) -> bool:
    kinds = ([each.samples for each in passes], [each.indices for each in passes])
    return any(_shared_count(streams) for streams in kinds)


def _are_duplicates(of_round: Round, one: Trainee, other: Trainee, comparisons: int) -> bool:
    a, b, ranks = of_round.passes[one], of_round.passes[other], len(of_round.passes)
    if a.last_step < b.first_step or b.last_step < a.first_step or len(set(a.samples)) < 2:
        return False
    if set(a.samples).isdisjoint(b.samples) and set(a.indices).isdisjoint(b.indices):
        return False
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
        shared = _shared_count(
            [(p.indices if by_index else p.samples) for p in map(of_round.passes.__getitem__, circle)]
        )
        return f"{_both(circle)} trained on the same {counted(shared, 'sample')}"

    message = f"{sentence(circles[0])} in pass {of_round.number}"
    team = [p for trainee, p in of_round.passes.items() if trainee.rank in training.team_of(circles[0][0])]
    size = first.facts.size or 0
    if by_index and all(p.is_finished or len(p.samples) * (p.facts.told_world or 1) >= size for p in team):
        if (unseen := size - len({index for each in team for index in each.indices})) > 0:
            message += f", and {unseen:,} of {size:,} were never seen"
    source = history.source(first.sampler or first.loader)
    cause, fix = _cause(passes, source, len(team))
    finding = _finding(training, f"{message}; {cause}", [each for c in circles for each in c], first.first_step)
    finding.source, finding.fix, finding.evidence = source, fix, [sentence(each) for each in circles[1:]]
    return finding


def _cause(passes: list[Pass], source: str | None, ranks: int) -> tuple[str, str]:
    first, told = passes[0], {each.facts.told_rank for each in passes}
    on_all = "on both" if len(passes) == 2 else "on each"
    sampler = f"the sampler{at(source)}" if first.sampler else f"the {first.facts.sampler} of the loader{at(source)}"
    if first.facts.is_iterable:
        return f"the stream of the loader{at(source)} is not split by rank", _SPLIT_A_STREAM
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


# Between a loader's workers.


def between_workers(training: Training, rounds: list[Round]) -> Iterator[Finding]:
    reported: set[str] = set()
    for each in rounds:
        found = {t: streams for t, p in each.passes.items() if (streams := _duplicated_streams(p))}
        if not found or (loader := repr(each.passes[first := next(iter(found))].loader)) in reported:
            continue
        reported.add(loader)
        of_pass = each.passes[first]
        source = training.run.history.source(of_pass.loader)
        message = (
            f"{len(found[first])} workers of {first.actor} gave the same {counted(_shared_count(found[first]), 'sample')}"
            f" in pass {each.number}; the stream of the loader{at(source)} is not split by worker"
        )
        finding = _finding(training, message, list(found), of_pass.first_step)
        finding.source, finding.fix = source, _SPLIT_A_STREAM
        yield finding


def _duplicated_streams(of_pass: Pass) -> list[list[int]]:
    """The workers of a dataset with indices are each told what to fetch."""
    by_worker: dict[int | None, list[int]] = defaultdict(list)
    for worker, start, end in zip(of_pass.workers, [0, *of_pass.batch_ends], of_pass.batch_ends, strict=False):
        by_worker[worker] += of_pass.samples[start:end] if of_pass.facts.is_iterable else ()
    pairs = [
        p for p in combinations(by_worker, 2) if overlap_in_streams(*map(by_worker.__getitem__, p), len(by_worker))
    ]
    return [by_worker[worker] for worker in {worker for pair in pairs for worker in pair}]


# Between ranks that have none.


def without_loaders(training: Training) -> Iterator[Finding]:
    """Every call must agree, since noise or a fixed grid is an input too."""
    streams: dict[Trainee, dict[str, list[int]]] = {}
    for trainee in (each for each in training.trainees if each.trained_inputs):
        streams[trainee] = defaultdict(list)
        for given in trainee.trained_inputs:
            streams[trainee][repr(given.stack)] += given.rows
    pairs = [
        (one, other)
        for (one, own), (other, others) in combinations(streams.items(), 2)
        if training.are_data_parallel(one, other) and own.keys() == others.keys()
        if all(overlap_in_streams(own[site], others[site], len(streams)) for site in own)
        if not _have_other_targets(one, other)
    ]
    if not pairs:
        return
    circles = _circles(pairs)
    first = circles[0][0].trained_inputs[0]
    source, rows = training.run.history.source(first.stack), [streams[t][repr(first.stack)] for t in circles[0]]
    how = "the same batches" if in_lockstep(*rows[:2]) else "overlapping data"
    message = (
        f"{_both(circles[0])} trained on the same {counted(_shared_count(rows), 'sample')}; "
        f"the model{at(source)} was given {how} {'on both' if len(rows) == 2 else 'on each'}"
    )
    finding = _finding(training, message, [each for circle in circles for each in circle], first.step)
    finding.source, finding.evidence = source, [f"so did {_both(each)}" for each in circles[1:]]
    finding.fix = "give each rank its own share of the data, or seed the draws of batches with the global rank"
    yield finding


def _have_other_targets(one: Trainee, other: Trainee) -> bool:
    """The same output gave another loss."""
    pairs = zip(one.losses, other.losses, strict=False)
    return any(a.output and a.output == b.output and repr(a.value) != repr(b.value) for a, b in pairs)

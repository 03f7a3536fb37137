"""`same-order`: a sampler that shuffles gave two passes the same order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, nodes_of
from distlab.checks.training.teams import Training, ranks_of
from distlab.history.result import Finding
from distlab.history.training.identity import read_one_dataset
from distlab.history.training.trainee import Pass, Trainee
from distlab.scenario.model.declarations import FindingKind

SAME_ORDER = FindingKind("same-order", "a sampler that shuffles gave two passes one order", moves_with_shape=True)
_SURPRISE_BITS = 14


def same_orders(training: Training) -> Iterator[Finding]:
    found: dict[str, dict[Trainee, tuple[list[int], list[Pass]]]] = defaultdict(dict)
    for trainee in training.trainees:
        by_loader: dict[tuple[str, str], list[Pass]] = defaultdict(list)
        for each in trainee.passes_for("training"):
            by_loader[repr(each.loader), each.facts.fingerprint].append(each)
        for (loader, _), passes in by_loader.items():
            if repeats := _repeated_passes(trainee, passes):
                found[loader][trainee] = repeats, passes
    for by_trainee in found.values():
        trainee, (repeats, passes) = next(iter(by_trainee.items()))
        later = passes[repeats[0]]
        source = training.run.history.source(later.sampler or later.loader)
        sampler = f"the sampler{at(source)}" if later.sampler else f"the sampler of the loader{at(source)}"
        message = f"{sampler} shuffles, yet gave {name_ranks(ranks_of(by_trainee))} the same order"
        finding = Finding(kind=SAME_ORDER.name, message=f"{message} in passes {repeats[0]} and {repeats[0] + 1}")
        finding.job, finding.source, finding.time = training.job, source, trainee.time_of(later.first_step + 1)
        finding.ranks, finding.nodes = ranks_of(by_trainee), nodes_of(each.actor for each in by_trainee)
        finding.evidence = [f"{len(repeats)} of {len(passes)} passes repeat the one before"]
        if later.facts.told_rank is None:
            finding.fix = "seed the sampler once, and not before each pass; or make the epoch part of its seed"
        else:
            finding.fix = "call sampler.set_epoch(epoch) before each pass"
        yield finding


def _repeated_passes(trainee: Trainee, passes: list[Pass]) -> list[int]:
    """Their places, if chance cannot explain them."""
    places, bits = [], 0.0
    for place, (earlier, later) in enumerate(pairwise(passes), 1):
        length = min(len(earlier.indices), len(later.indices))
        order = earlier.indices[:length]
        if not (later.facts.shuffles and later.has_indices) or order != later.indices[:length]:
            continue
        if not (later.facts.is_as_before or read_one_dataset([earlier], [later])):
            continue
        # In one batch that is the whole pass, order means nothing.
        is_one_batch = len(later.batch_ends) == 1 and (later.is_finished or length == later.facts.size)
        is_sorted = list(order) in (sorted(order), sorted(order, reverse=True))
        if not is_one_batch and not is_sorted and _go_on_with_one_optimizer(trainee, earlier, later):
            places.append(place)
            bits += math.lgamma(len(set(order)) + 1) / math.log(2) - math.log2(len(passes))
    return places if bits >= _SURPRISE_BITS else []


def _go_on_with_one_optimizer(trainee: Trainee, earlier: Pass, later: Pass) -> bool:
    """A second experiment may rightly begin with the first one's seed."""
    steps = trainee.step(earlier.first_step + 1), trainee.step(later.first_step + 1)
    return steps[0] is not None and steps[1] is not None and steps[0].optimizer == steps[1].optimizer

"""`same-order`: a sampler that shuffles gave two passes the same order."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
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

SAME_ORDER = FindingKind("same-order", "two epochs had the same shuffled order", moves_with_shape=True)
_SURPRISE_BITS = 14


def same_orders(training: Training) -> Iterator[Finding]:
    found: dict[str, dict[Trainee, tuple[list[tuple[int, int]], list[Pass]]]] = defaultdict(dict)
    for trainee in training.trainees:
        by_loader: dict[tuple[str, str], list[Pass]] = defaultdict(list)
        for each in trainee.passes_for("training"):
            by_loader[repr(each.loader), each.facts.fingerprint].append(each)
        for (loader, _), passes in by_loader.items():
            if repeats := _repeated_passes(trainee, passes):
                found[loader][trainee] = repeats, passes
    for by_trainee in found.values():
        trainee, (repeats, passes) = next(iter(by_trainee.items()))
        first, second = repeats[0]
        later = passes[second]
        source = training.run.history.source(later.sampler or later.loader)
        sampler = f"the sampler{at(source)}" if later.sampler else f"the sampler of the loader{at(source)}"
        message = f"{sampler} shuffles, yet gave {name_ranks(ranks_of(by_trainee))} the same order"
        finding = Finding(kind=SAME_ORDER.name, message=f"{message} in passes {first + 1} and {second + 1}")
        finding.job, finding.source, finding.time = training.job, source, trainee.time_of(later.first_step + 1)
        finding.ranks, finding.nodes = ranks_of(by_trainee), nodes_of(each.actor for each in by_trainee)
        finding.evidence = [f"{len(repeats)} of {len(passes)} passes repeat the one before"]
        if later.facts.told_rank is None:
            finding.fix = "seed the sampler once, and not before each pass; or make the epoch part of its seed"
        else:
            finding.fix = "call sampler.set_epoch(epoch) before each pass"
        yield finding


def _repeated_passes(trainee: Trainee, passes: list[Pass]) -> list[tuple[int, int]]:
    """The places of each and of the one that it repeats, if chance cannot explain them.

    A second experiment may rightly begin with the first one's seed, so passes are compared within one training.
    """
    by_optimizer: dict[int, list[int]] = defaultdict(list)
    for place, each in enumerate(passes):
        if step := trainee.step(each.first_step + 1):
            by_optimizer[step.optimizer].append(place)
    pairs = sorted(pair for places in by_optimizer.values() for pair in pairwise(places))
    repeats = [(a, b) for a, b in pairs if _have_one_order(passes[a], passes[b])]
    if not repeats:
        # One such repeat is a second phase that counts its epochs from 0 again.
        starts = [places[0] for places in by_optimizer.values()][1:]
        repeats = [(b - 1, b) for b in starts if _have_one_order(passes[b - 1], passes[b])]
        repeats = [(a, b) for a, b in repeats if _goes_on_with_its_weights(trainee, passes[b].first_step)]
        repeats = repeats if len(repeats) == len(passes) - 1 > 1 else []
    orders = (passes[a].indices[: len(passes[b].indices)] for a, b in repeats)
    bits = sum(math.lgamma(len(set(order)) + 1) / math.log(2) - math.log2(len(passes)) for order in orders)
    return repeats if bits >= _SURPRISE_BITS else []


def _have_one_order(earlier: Pass, later: Pass) -> bool:
    length = min(len(earlier.indices), len(later.indices))
    order = earlier.indices[:length]
    if not (later.facts.shuffles and later.has_indices) or order != later.indices[:length]:
        return False
    if not (later.facts.is_as_before or read_one_dataset([earlier], [later])):
        return False
    # In one batch that is the whole pass, order means nothing.
    is_one_batch = len(later.batch_ends) == 1 and (later.is_finished or length == later.facts.size)
    return not is_one_batch and list(order) not in (sorted(order), sorted(order, reverse=True))


def _goes_on_with_its_weights(trainee: Trainee, step: int) -> bool:
    """The next step began with the weights that this one left, whichever optimizer took it."""
    for model in trainee.models:
        start = bisect_left(model.looks, step, key=lambda look: look.step)
        looks = model.looks[start : bisect_right(model.looks, step, key=lambda look: look.step) + 1]
        if len(looks) > 1 and looks[0].moment == looks[-1].moment == "after" and looks[-1].step == step + 1:
            if len({look.digests for look in looks[:-1]}) == 1:
                return True
    return False

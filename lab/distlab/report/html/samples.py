"""Which rank saw which samples: for each pass, a row of cells for each rank."""

from __future__ import annotations

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from typing import Any

from distlab.history.history import History
from distlab.history.training.counting import Pieces, count_different, in_order, repeated
from distlab.history.training.identity import read_one_dataset
from distlab.history.training.rounds import rounds_of
from distlab.history.training.trainee import Pass, Trainee

FIRST_PASSES, LAST_PASSES = 12, 4
MOST_CELLS, CELLS_OF_ALL_RANKS = 256, 4096


def sample_maps(history: History, team: list[Trainee], rows: int) -> dict[str, Any]:
    """All of the team is counted, and its first `rows` are drawn."""
    maps, left_out = [], 0
    for use in ("training", "evaluation"):
        rounds = [each for each in rounds_of(team, use) if any(p.samples for p in each.passes.values())]
        kept = rounds[:FIRST_PASSES] + rounds[FIRST_PASSES:][-LAST_PASSES:]
        left_out += len(rounds) - len(kept)
        for each in kept:
            source = history.source(next(iter(each.passes.values())).loader)
            label = f"{use} pass {each.number}" + (f" of the loader at {source}" if source else "")
            maps.append({"label": label, **_of_passes([each.passes.get(trainee) for trainee in team], rows)})
        if use == "training" and not rounds and any(each.trained_inputs for each in team):
            maps.append({"label": "the first rows that the model was given at each step", **_of_inputs(team, rows)})
    return {"samples": maps, "morePasses": left_out}


def _of_passes(of_ranks: list[Pass | None], rows: int) -> dict[str, Any]:
    passes = [each for each in of_ranks if each]
    facts = {"isFinished": all(each.is_finished for each in passes)}
    if len({each.facts.size for each in passes}) > 1 or not all(read_one_dataset(passes[:1], [p]) for p in passes):
        seen = [each.samples if each else () for each in of_ranks]
        return facts | _cells(enumerate(_holders(seen)), count_different(seen), rows) | {"order": "rank"}
    seen = [each.indices if each else () for each in of_ranks]
    size = max(passes[0].facts.size or 0, count_different(seen))
    if passes[0].split or not all(0 <= index < size for each in seen for index in each):
        # A subset's indices are those of the dataset behind it, so the place of one that nobody saw is unknown.
        indices = array("q", in_order(seen))
        placed = ((bisect_left(indices, index), holders) for index, holders in _samples(seen))
        return facts | _cells(placed, size, rows) | {"order": "subset"}
    return facts | _cells(_samples(seen), size, rows) | {"order": "index"}


def _of_inputs(team: list[Trainee], rows: int) -> dict[str, Any]:
    """With no loader there are no passes, so only ranks that have a row at the same step share it."""
    size = sum(map(count_different, _rows_by_step(team)))
    holders = (each for seen in _rows_by_step(team) for each in _holders(seen))
    return _cells(enumerate(holders), size, rows) | {"order": "step", "isFinished": True}


def _rows_by_step(team: list[Trainee]) -> Iterator[list[list[int]]]:
    inputs = (zip(repeat(row), trainee.trained_inputs) for row, trainee in enumerate(team))
    for _, at_step in groupby(heapq.merge(*inputs, key=lambda each: each[1].step), key=lambda each: each[1].step):
        seen: list[list[int]] = [[] for _ in team]
        for row, given in at_step:
            seen[row] += given.rows
        yield seen


def _samples(seen: Pieces) -> Iterator[tuple[int, list[int]]]:
    """Each as it is first met, with the row of a rank for each time that the rank had it."""
    again: dict[int, list[int]] = {sample: [] for sample in repeated(seen)}
    for row, samples in enumerate(seen):
        for sample in filter(again.__contains__, samples):
            again[sample].append(row)
    for row, samples in enumerate(seen):
        for sample in samples:
            if sample not in again:
                yield sample, [row]
            elif holders := again[sample]:
                again[sample] = []
                yield sample, holders


def _holders(seen: Pieces) -> Iterator[list[int]]:
    return (holders for _, holders in _samples(seen))


def _cells(placed: Iterable[tuple[int, list[int]]], size: int, rows: int) -> dict[str, Any]:
    """Cell `n` of `count` holds the places from `ceil(n * size / count)` on. A rank's row counts them three ways."""
    count = min(size, MOST_CELLS, CELLS_OF_ALL_RANKS // rows)
    drawn = [{kind: [0] * count for kind in ("alone", "repeated", "shared")} for _ in range(rows)]
    starts = [-(-cell * size // count) for cell in range(count + 1)]
    unseen, shared = [starts[cell + 1] - starts[cell] for cell in range(count)], 0
    for place, holders in placed:
        cell, ranks = place * count // size, set(holders)
        kind = "shared" if len(ranks) > 1 else "repeated" if len(holders) > 1 else "alone"
        unseen[cell] -= 1
        shared += kind == "shared"
        for row in ranks:
            if row < rows:
                drawn[row][kind][cell] += 1
    return {"size": size, "shared": shared, "starts": starts, "rows": drawn, "unseen": unseen}

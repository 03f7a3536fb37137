"""Which rank saw which samples: for each pass, a row of cells for each rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from distlab.history.history import History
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
        places = _places(sample for each in seen for sample in each)
        return facts | _cells(seen, places, len(places), rows) | {"order": "rank"}
    seen = [each.indices if each else () for each in of_ranks]
    indices = sorted({index for each in seen for index in each})
    size = max(passes[0].facts.size or 0, len(indices))
    if passes[0].split or indices[0] < 0 or indices[-1] >= size:
        # A subset's indices are those of the dataset behind it, so the place of one that nobody saw is unknown.
        return facts | _cells(seen, _places(indices), size, rows) | {"order": "subset"}
    return facts | _cells(seen, {index: index for index in indices}, size, rows) | {"order": "index"}


def _of_inputs(team: list[Trainee], rows: int) -> dict[str, Any]:
    """With no loader there are no passes, so only ranks that have a row at the same step share it."""
    seen = [[(given.step, row) for given in each.trained_inputs for row in given.rows] for each in team]
    places = _places(sorted((key for each in seen for key in each), key=lambda key: key[0]))
    return _cells(seen, places, len(places), rows) | {"order": "step", "isFinished": True}


def _places(samples: Iterable[Hashable]) -> dict[Hashable, int]:
    return {sample: place for place, sample in enumerate(dict.fromkeys(samples))}


def _cells(seen: Sequence[Sequence[Hashable]], places: Mapping[Any, int], size: int, rows: int) -> dict[str, Any]:
    """Cell `n` of `count` holds the places from `ceil(n * size / count)` on. A rank's row counts them three ways."""
    count = min(size, MOST_CELLS, CELLS_OF_ALL_RANKS // rows)
    times = [Counter(each) for each in seen]
    holders = Counter(sample for each in times for sample in each)
    drawn = []
    for own in times[:rows]:
        row = {kind: [0] * count for kind in ("alone", "repeated", "shared")}
        for sample, number in own.items():
            kind = "shared" if holders[sample] > 1 else "repeated" if number > 1 else "alone"
            row[kind][places[sample] * count // size] += 1
        drawn.append(row)
    starts = [-(-cell * size // count) for cell in range(count + 1)]
    unseen = [starts[cell + 1] - starts[cell] for cell in range(count)]
    for sample in holders:
        unseen[places[sample] * count // size] -= 1
    shared = sum(number > 1 for number in holders.values())
    return {"size": size, "shared": shared, "starts": starts, "rows": drawn, "unseen": unseen}

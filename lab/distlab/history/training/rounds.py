"""The ranks' passes over their data, side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from distlab.history.training.counting import count_different
from distlab.history.training.trainee import Pass, Trainee


@dataclass
class Round:
    """One pass of one loader, on each rank that made it."""

    number: int
    passes: dict[Trainee, Pass]

    @property
    def has_no_repeats(self) -> bool:
        passes = list(self.passes.values())
        return sum(len(each.samples) for each in passes) == count_identities(passes)


def identities(of_pass: Pass) -> Iterator[object]:
    """For counting."""
    if of_pass.has_indices:
        return ((of_pass.facts.fingerprint, index) for index in of_pass.indices)
    return iter(of_pass.samples)


def count_identities(passes: Iterable[Pass]) -> int:
    """How many different `identities` they have."""
    by_dataset: dict[str | None, list[Sequence[int]]] = defaultdict(list)
    for each in passes:
        if each.has_indices:
            by_dataset[each.facts.fingerprint].append(each.indices)
        else:
            by_dataset[None].append(each.samples)
    return sum(map(count_different, by_dataset.values()))


def rounds_of(trainees: Iterable[Trainee], use: str = "training") -> list[Round]:
    rounds: dict[tuple[str, int], Round] = {}
    for trainee in trainees:
        numbers = Counter[str]()
        for each in trainee.passes_for(use):
            numbers[loader := repr(each.loader)] += 1
            rounds.setdefault((loader, numbers[loader]), Round(numbers[loader], {})).passes[trainee] = each
    return list(rounds.values())

"""Compares the ranks' copies of some tensors by the states that they went through.

Ranks may take different numbers of steps, as under Join or local SGD, and a record may end early. So states are
matched by their digests, and not by their places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import NamedTuple

from distlab.history.training.trainee import Look, Model, Trainee, pick
from distlab.protocol.events import Stack


class State(NamedTuple):
    digest: str
    step: int
    is_before: bool
    """It was found before that step, and is not what the step before had left."""
    stack: Stack


class Detour(NamedTuple):
    place: int
    ends_in: str | None


@dataclass(frozen=True)
class Copy:
    trainee: Trainee
    model: Model
    is_complete: bool
    """It is known to have taken no further step."""


class Chain:
    """The states of one copy."""

    def __init__(self, copy: Copy, places: Sequence[int]) -> None:
        self.copy = copy
        self.trained: list[State] = []
        """Those that it trained with, and the last."""
        self.produced: set[str] = set()
        """By its own steps."""
        self.seen: dict[str, int] = {}
        """All, each with the number of `trained` states ahead of it."""
        self.is_rewritten = False
        """Something other than a step has changed it, so the last step's result may never have been used."""
        self.steps = 0
        first, *later = copy.model.looks
        # What the last step or Join left, and what it is now.
        left = current = State(pick(first.digests, places), first.step + 1, True, [])
        self.seen[left.digest] = 0
        for look in later:
            digest = pick(look.digests, places)
            if look.moment == "after":
                self.trained.append(current._replace(stack=current.stack or look.stack))
                self.produced.add(digest)
                self.steps += 1
                left = current = State(digest, look.step, False, look.stack)
            elif look.moment != "settled" or look is not later[-1]:
                current = left if digest == left.digest else State(digest, look.step + 1, True, [])
                left = current if look.moment == "settled" else left
                self.is_rewritten |= current is not left
            self.seen.setdefault(digest, len(self.trained))
        if not (self.is_rewritten and self.trained):
            self.trained.append(current)

    def has_replaced(self, digest: str) -> bool:
        """Whether it had that state, and trained on with another."""
        place = self.seen.get(digest, len(self.trained))
        return place < len(self.trained) and self.trained[place].digest != digest

    def detours_from(self, other: Chain) -> dict[str | None, Detour]:
        """Where it trained with states that the other never had, by the last state that both had before."""
        detours: dict[str | None, Detour] = {}
        trained, common = {state.digest for state in self.trained}, None
        for digest, place in self.seen.items():
            if digest in other.seen:
                if common in detours:
                    detours[common] = detours[common]._replace(ends_in=digest)
                common = digest
            elif digest in trained:
                detours.setdefault(common, Detour(place, None))
        return detours


def keep_in_step(copies: list[Copy], places: Sequence[int]) -> bool:
    """They went through the same states, as far as each was seen to get. This usual case needs no chains."""
    changes = (groupby(pick(look.digests, places) for look in copy.model.looks) for copy in copies)
    for states in zip_longest(*changes):
        if len({state[0] for state in states if state}) > 1:
            return False
        if any(copy.is_complete and not state for copy, state in zip(copies, states, strict=True)):
            return False
    return True


@dataclass
class Parting:
    """The first states in which copies that should be one were not."""

    sides: dict[str | None, list[tuple[Chain, State | None]]]
    """By digest. None for those that had taken their last step."""

    @property
    def states(self) -> list[State]:
        return [state for side in self.sides.values() for _, state in side if state]


def were_averaged(one: Chain, other: Chain) -> bool:
    """They differed, and then met in a state that is not merely one of theirs, copied over the other.

    Under a wrapper they must have trained on from there, since they may all have loaded some other weights at the end.
    """
    own, others = one.detours_from(other), other.detours_from(one)
    meetings = {own[common].ends_in for common in own.keys() & others.keys()}
    if any(each.keeper != "none" for each in one.copy.model.tensors):
        meetings &= {state.digest for state in one.trained[: one.steps]}
    return any(each and (each in one.produced) == (each in other.produced) for each in meetings)


def _parts_at(longer: Chain, other: Chain) -> int | None:
    """The place in the longer chain. A detour of one alone is a Join, a record cut short, or a step not taken."""
    own, others = longer.detours_from(other), other.detours_from(longer)
    if not own or were_averaged(longer, other):
        return None
    if places := [own[common].place for common in own.keys() & others.keys()]:
        return min(places)
    last = next(reversed(own.values()))
    has_skipped = last.ends_in is None and other.copy.is_complete and not other.is_rewritten
    ends_alike = longer.copy.model.looks[-1].digests == other.copy.model.looks[-1].digests
    return last.place if has_skipped and not ends_alike else None


def first_parting(chains: list[Chain]) -> Parting | None:
    longest = max(chains, key=lambda chain: len(chain.trained))
    places = [place for other in chains if other is not longest and (place := _parts_at(longest, other)) is not None]
    if not places:
        return None
    place = min(places)
    if place and any(chain.has_replaced(longest.trained[place - 1].digest) for chain in chains):
        place -= 1
    common = longest.trained[place - 1].digest if place else None
    sides: dict[str | None, list[tuple[Chain, State | None]]] = defaultdict(list)
    for chain in (each for each in chains if common is None or common in each.seen):
        later = chain.trained[chain.seen[common] :] if common else chain.trained
        state = next((each for each in later if each.digest != common), None)
        if state or chain.copy.is_complete:
            sides[state.digest if state else None].append((chain, state))
    return Parting(sides) if len(sides) > 1 else None


def parting_of_whole(copies: list[Copy], places: Sequence[int]) -> Parting | None:
    """A difference in elements that the look at each step passes over, as in a few rows of an embedding."""
    looks: dict[tuple[int, str], list[tuple[Copy, Look]]] = defaultdict(list)
    for copy in copies:
        for look in {each.step: each for each in copy.model.looks if each.whole}.values():
            looks[look.step, pick(look.digests, places)].append((copy, look))
    first: list[tuple[Copy, Look]] = []
    for _, alike in sorted((item for item in looks.items() if len(item[1]) > 1), key=lambda item: item[0]):
        first = (first or alike) if len({pick(look.whole, places) for _, look in alike}) > 1 else []
    sides: dict[str | None, list[tuple[Chain, State | None]]] = defaultdict(list)
    for copy, look in first:
        chain, digest = Chain(copy, places), pick(look.whole, places)
        sides[digest].append((chain, State(digest, look.step, False, look.stack or chain.trained[-1].stack)))
    return Parting(sides) if sides else None


class UnequalUse(NamedTuple):
    look: Look
    base: str
    changed: list[Copy]
    unchanged: list[Copy]


_UseKey = tuple[str, str, int]
"""The weights that training left, a line, and how many other weights the line has had since."""


def _uses(copy: Copy, places: Sequence[int]) -> Iterator[tuple[_UseKey, Look, str]]:
    base, seen = None, defaultdict[str, list[str]](list)
    for look in copy.model.looks:
        digest = pick(look.digests, places)
        if look.moment in ("after", "settled"):
            base = digest
            seen.clear()
        elif look.moment == "use" and base and digest not in (earlier := seen[repr(look.stack)]):
            yield (base, repr(look.stack), len(earlier)), look, digest
            earlier.append(digest)


def first_unequal_use(copies: list[Copy], places: Sequence[int]) -> UnequalUse | None:
    """A line that some ranks ran with the weights that training left, and others with weights put in their place."""
    rewritten = {key for copy in copies for key, _, digest in _uses(copy, places) if digest != key[0]}
    uses: dict[_UseKey, list[tuple[Copy, Look, str]]] = defaultdict(list)
    for copy in copies if rewritten else ():
        for key, look, digest in _uses(copy, places):
            if key in rewritten:
                uses[key].append((copy, look, digest))
    for (base, _, _), alike in uses.items():
        changed = [(copy, look) for copy, look, digest in alike if digest != base]
        if 0 < len(changed) < len(alike):
            unchanged = [copy for copy, _, digest in alike if digest == base]
            return UnequalUse(changed[0][1], base, [copy for copy, _ in changed], unchanged)
    return None

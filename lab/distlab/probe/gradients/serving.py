"""In one process: puts the ranks' draws in the place of its own. Each round of steps is one trial."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from distlab.probe.gradients import handed_over
from distlab.probe.gradients.draws import Key, Source, is_loader, join
from distlab.protocol.gradients import StepSketch


class _Shares(NamedTuple):
    draws: list[list[bytes]]
    """By rank."""
    in_a_round: int


class Server:
    def __init__(self, trials: list[dict[str, Any]], backwards: int, stretch: int) -> None:
        """The ranks accumulate over `backwards` batches, and this process over `stretch` times as many."""
        self.round = 0
        self._trials, self._backwards, self._stretch = trials, backwards, stretch
        self._drawn = Counter[Key]()
        self._served: set[int] = set()
        self._spoiled: set[int] = set()
        self._is_own_size = True
        self._shares: dict[Key, _Shares] | None = None

    def _shares_of(self, key: Key) -> _Shares | None:
        if self._shares is None:
            ranks = [pickle.loads(zlib.decompress(base64.b64decode(each))) for each in handed_over.draws]
            found = {each: self._share_out(each, [own.get(each) for own in ranks]) for each in ranks[0]}
            self._shares = {each: shares for each, shares in found.items() if shares}
        return self._shares.get(key)

    def _share_out(self, key: Key, sources: list[Source | None]) -> _Shares | None:
        first, world = sources[0], len(sources)
        assert first is not None
        if is_loader(key) and not any(sources[1:]):
            # Rank 0 drew for all, and dealt the batches out.
            return _Shares([first.draws[rank::world] for rank in range(world)], self._backwards)
        draws = [each.draws for each in sources if each]
        if len(draws) < world or not (is_loader(key) or first.is_constant or draws.count(first.draws) < world):
            return None
        # Draws may be made ahead, one at a time or all at once.
        before, between = first.counts.get(0, 0), first.counts.get(1, 0)
        is_exact = before < self._backwards or before == between
        return _Shares(draws, max(before, 1) if is_exact else self._backwards)

    def met_weights(self, length: int) -> None:
        pass

    def start_again(self, key: Key) -> None:
        self._drawn.pop(key, None)

    def batch(self, key: Key, own: Any, samples: bytes | None, collate: Callable[[list[Any]], Any]) -> Any:
        return self._serve(key, own, collate, lambda parts: len(pickle.loads(samples or b"")) == sum(map(len, parts)))

    def tensor(self, key: Key, own: Any, made_from: frozenset[int]) -> Any:
        return self._serve(key, own, join, lambda parts: len(own) == sum(map(len, parts)))

    def _serve(self, key: Key, own: Any, make: Callable[[list[Any]], Any], is_as_large: Callable[[Any], bool]) -> Any:
        if (shares := self._shares_of(key)) is None:
            return own
        stretch = 1 if shares.in_a_round % self._backwards else self._stretch
        number, place = divmod(self._drawn[key], shares.in_a_round * stretch)
        self._drawn[key] += 1
        if number >= len(self._trials):
            return own
        trial = self._trials[number]
        turn, group = divmod(place, stretch)
        if trial["is_first_batch_only"]:
            turn %= max(1, shares.in_a_round // self._backwards)
        size = len(trial["ranks"]) // stretch
        ranks, index = trial["ranks"][group * size : (group + 1) * size], trial["round"] * shares.in_a_round + turn
        try:
            parts = [pickle.loads(shares.draws[rank][index]) for rank in ranks]
            self._is_own_size &= number > 0 or is_as_large(parts)
            joined = make(parts)
        except Exception:
            # The ranks drew fewer, or the job's own code cannot make one batch of these.
            if is_loader(key):
                self._spoiled.add(number)
            return own
        if any(each != shares.draws[0] for each in shares.draws) or is_loader(key):
            self._served.add(number)
        return joined

    def stepping(self, sketch: StepSketch, is_last: bool) -> None:
        sketch.is_served = self.round in self._served - self._spoiled
        sketch.is_own_size = self._is_own_size

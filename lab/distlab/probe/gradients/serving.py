"""In one process: puts the ranks' draws in the place of its own. Each round of steps is one trial."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from distlab.probe.gradients import handed_over
from distlab.probe.gradients.draws import Key, Source, is_in_a_block, is_loader, join
from distlab.protocol.gradients import StepSketch


class _Shares(NamedTuple):
    draws: list[list[bytes]]
    """By rank."""
    in_a_round: int
    others: set[int]


class Server:
    def __init__(self, trials: list[dict[str, Any]], backwards: int, stretch: int) -> None:
        """The ranks accumulate over `backwards` batches, and this process over `stretch` times as many."""
        self.round = 0
        self._trials, self._backwards, self._stretch = trials, backwards, stretch
        self._drawn = Counter[Key]()
        self._served: set[int] = set()
        self._spoiled: set[int] = set()
        self._errors: dict[int, str] = {}
        self._own_sizes: dict[bool, tuple[int, float]] = {}
        """The first size and share, by whether gradients were off. A draw without them may be an evaluation's."""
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
            return _Shares([first.draws[rank::world] for rank in range(world)], self._backwards, set())
        draws = [each.draws for each in sources if each]
        if len(draws) < world or not (is_loader(key) or first.is_constant or draws.count(first.draws) < world):
            return None
        # Draws may be made ahead, one at a time or all at once.
        before, between = first.counts.get(0, 0), first.counts.get(1, 0)
        if 0 < between <= before and not between % self._backwards:
            return _Shares(draws, between, first.others)
        return _Shares(draws, min(max(before, 1), self._backwards), first.others)

    def met_weights(self, length: int) -> None:
        pass

    def start_again(self, key: Key) -> None:
        self._drawn.pop(key, None)

    def batch(self, key: Key, own: Any, samples: bytes | None, collate: Callable[[list[Any]], Any]) -> Any:
        return self._serve(key, own, collate, lambda: len(pickle.loads(samples or b"")))

    def tensor(self, key: Key, own: Any, made_from: frozenset[int]) -> Any:
        return self._serve(key, own, join, lambda: len(own))

    def _serve(self, key: Key, own: Any, make: Callable[[list[Any]], Any], own_size: Callable[[], int]) -> Any:
        if (shares := self._shares_of(key)) is None:
            return own
        stretch = 1 if shares.in_a_round % self._backwards else self._stretch
        drawn, self._drawn[key] = self._drawn[key], self._drawn[key] + 1
        number, place = divmod(drawn - sum(each < drawn for each in shares.others), shares.in_a_round * stretch)
        if drawn in shares.others or number >= len(self._trials):
            return own
        trial = self._trials[number]
        for_a_backward = max(1, shares.in_a_round // self._backwards)
        backward, within = divmod(place, for_a_backward)
        turn, group = divmod(backward, stretch)
        index = trial["round"] * shares.in_a_round + within
        index += 0 if trial["is_first_batch_only"] else turn * for_a_backward
        size = len(trial["ranks"]) // stretch
        ranks = trial["ranks"][group * size : (group + 1) * size]
        try:
            parts = [pickle.loads(shares.draws[rank][index]) for rank in ranks]
            joined = make(parts)
            if is_in_a_block(key) not in self._own_sizes and (length := own_size()):
                self._own_sizes[is_in_a_block(key)] = length, length / sum(map(len, parts))
        except Exception as error:
            # The ranks drew fewer, or the job's own code cannot make one batch of these.
            if all(index < len(shares.draws[rank]) for rank in ranks):
                self._errors[number] = type(error).__name__
            if is_loader(key) and not is_in_a_block(key):
                self._spoiled.add(number)
            return own
        if any(each != shares.draws[0] for each in shares.draws) or is_loader(key):
            self._served.add(number)
        return joined

    def stepping(self, sketch: StepSketch, is_last: bool) -> None:
        sketch.is_served = self.round in self._served - self._spoiled
        sketch.has_sources, sketch.joining_error = bool(self._drawn), self._errors.get(self.round)
        sketch.own_size, sketch.own_share = self._own_sizes.get(False) or self._own_sizes.get(True, (0, 1.0))

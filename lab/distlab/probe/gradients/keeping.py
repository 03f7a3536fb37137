"""On a rank: keeps the first draws of each source, and hands them to the lab."""

from __future__ import annotations

import hashlib
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from distlab.probe import channel
from distlab.probe.gradients.draws import Key, Source, is_in_a_block, is_loader, pack
from distlab.probe.training import calls, tensors
from distlab.protocol.gradients import DRAWS_NAME, MOST_BYTES_OF_DRAWS, StepSketch

# A line may make a few tensors for each backward pass, as for a real batch and a fake one. More are single samples.
_MOST_FOR_A_BACKWARD = 3
_MOST_BYTES_IN_ALL = 8 * MOST_BYTES_OF_DRAWS


class Keeper:
    def __init__(self, rounds: int, backwards: int, world: int) -> None:
        self.round = 0
        self._bytes = Counter[bool]()
        """Counted apart for blocks without gradients, so that an evaluation leaves room for the training's draws."""
        self._rounds, self._backwards, self._world = rounds, backwards, world
        self._sources: dict[Key, Source] = defaultdict(Source)
        self._lengths: dict[Key, list[tuple[int, frozenset[int]]]] = defaultdict(list)
        """For a line: the length of each tensor that was kept, with those of the tensors that it was made from."""
        self._batch_sizes: set[int] = set()
        self._operand_sizes: set[int] = set()
        self._cut_short: set[Key] = set()
        calls.on_call.append(self._on_call)

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: int) -> None:
        if (first := next((each for each in tensors.inside((args, kwargs), 5) if each.ndim), None)) is not None:
            self._batch_sizes.add(len(first))

    def met_weights(self, length: int) -> None:
        """This tells the batch size of a model that is made of functions."""
        self._operand_sizes = self._operand_sizes or {length}

    def start_again(self, key: Key) -> None:
        self._sources.pop(key, None)
        self._cut_short.discard(key)

    def batch(self, key: Key, own: Any, samples: bytes | None, collate: Callable[[list[Any]], Any]) -> Any:
        # Accelerate's rank 0 may draw for all.
        self._keep(key, self._world, lambda: samples)
        return own

    def tensor(self, key: Key, own: Any, made_from: frozenset[int]) -> Any:
        source = self._sources[key]
        if self._keep(key, _MOST_FOR_A_BACKWARD, lambda: pack(own) if own.nbytes < MOST_BYTES_OF_DRAWS else None):
            self._lengths[key].append((len(own), made_from))
            source.is_constant = (source.is_constant or len(source.draws) == 1) and bool(
                (own == own.flatten()[0]).all()
            )
        return own

    def _keep(self, key: Key, for_a_backward: int, packed: Callable[[], bytes | None]) -> bool:
        source = self._sources[key]
        source.counts[self.round] = source.counts.get(self.round, 0) + 1
        if key in self._cut_short or len(source.draws) > self._rounds * self._backwards * for_a_backward:
            return False
        is_spent = self._bytes[is_in_a_block(key)] > _MOST_BYTES_IN_ALL and not is_loader(key)
        data = None if is_spent else packed()
        if data is None or len(data) + sum(map(len, source.draws)) > MOST_BYTES_OF_DRAWS:
            self._cut_short.add(key)
            return False
        source.draws.append(data)
        self._bytes[is_in_a_block(key)] += len(data)
        return True

    def _batches_of(self, key: Key) -> Source | None:
        """None if the line makes no batches. What it works out from one, one process is left to work out too."""
        sizes, source = self._batch_sizes or self._operand_sizes, self._sources[key]
        if is_in_a_block(key) and not self._keeps_pace(source):
            return None
        if is_loader(key):
            return source
        if not sizes or source.counts.get(1, 0) > _MOST_FOR_A_BACKWARD * self._backwards:
            return None
        # The last batch of a pass may be smaller. A function that makes batches may also make a whole dataset.
        made = self._lengths[key]
        others = {place for place, (length, _) in enumerate(made) if length > max(sizes)}
        batches = [each for place, each in enumerate(made) if place not in others]
        if not batches or batches[0][0] not in sizes or any(given and given <= sizes for _, given in batches):
            return None
        draws = [each for place, each in enumerate(source.draws) if place not in others]
        counts = source.counts | {0: source.counts.get(0, 0) - len(others)}
        return Source(draws, counts, source.is_constant, others)

    def _keeps_pace(self, source: Source) -> bool:
        """What prepares the training's batches draws a few for every step. An evaluation draws many, now and then."""
        most = max(self._world, _MOST_FOR_A_BACKWARD) * self._backwards
        counts = [source.counts.get(each, 0) for each in range(self._rounds)]
        return all(counts[:2]) and counts[-1] <= most and not source.is_constant

    def stepping(self, sketch: StepSketch, is_last: bool) -> None:
        if is_last:
            sources = {key: source for key in self._sources if (source := self._batches_of(key))}
            data = zlib.compress(pickle.dumps(sources), 1)
            channel.emit_data(DRAWS_NAME, data)
            sketch.draws = hashlib.sha256(data).hexdigest()[:16]
            lacking = [key for key in self._cut_short & {*sources} if len(sources[key].draws) < self._backwards]
            sketch.has_lost_draws = any(map(is_loader, lacking))

"""On a rank: keeps the first draws of each source, and hands them to the lab."""

from __future__ import annotations

import hashlib
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from distlab.probe import channel
from distlab.probe.gradients.draws import Key, Source, is_loader, pack
from distlab.probe.training import calls, tensors
from distlab.protocol.gradients import DRAWS_NAME, MOST_BYTES_OF_DRAWS, StepSketch

# A line may make a few tensors for each backward pass, as for a real batch and a fake one. More are single samples.
_MOST_FOR_A_BACKWARD = 3


class Keeper:
    def __init__(self, rounds: int, backwards: int, world: int) -> None:
        self.round = 0
        self._rounds, self._backwards, self._world = rounds, backwards, world
        self._sources: dict[Key, Source] = defaultdict(Source)
        self._lengths: dict[Key, set[tuple[int, frozenset[int]]]] = defaultdict(set)
        """For a line: the length of each tensor that it made, with those of the tensors that it was made from."""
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
        self._lengths[key].add((len(own), made_from))
        source = self._sources[key]
        if self._keep(key, _MOST_FOR_A_BACKWARD, lambda: pack(own) if own.nbytes < MOST_BYTES_OF_DRAWS else None):
            source.is_constant = (source.is_constant or len(source.draws) == 1) and bool(
                (own == own.flatten()[0]).all()
            )
        return own

    def _keep(self, key: Key, for_a_backward: int, packed: Callable[[], bytes | None]) -> bool:
        source = self._sources[key]
        source.counts[self.round] = source.counts.get(self.round, 0) + 1
        if key in self._cut_short or len(source.draws) >= self._rounds * self._backwards * for_a_backward:
            return False
        if (data := packed()) is None or len(data) + sum(map(len, source.draws)) > MOST_BYTES_OF_DRAWS:
            self._cut_short.add(key)
            return False
        source.draws.append(data)
        return True

    def _makes_batches(self, key: Key) -> bool:
        """What is worked out from a batch, such as a mask over its own sum, is left for the one process to work out."""
        sizes = self._batch_sizes or self._operand_sizes
        if self._sources[key].counts.get(1, 0) > _MOST_FOR_A_BACKWARD * self._backwards:
            return False
        return all(length in sizes and not (given and given <= sizes) for length, given in self._lengths[key])

    def stepping(self, sketch: StepSketch, is_last: bool) -> None:
        if is_last:
            sources = {key: each for key, each in self._sources.items() if is_loader(key) or self._makes_batches(key)}
            data = zlib.compress(pickle.dumps(sources), 1)
            channel.emit_data(DRAWS_NAME, data)
            sketch.draws = hashlib.sha256(data).hexdigest()[:16]
            sketch.has_lost_draws = any(
                len(sources[key].draws) < self._backwards for key in self._cut_short & {*sources}
            )

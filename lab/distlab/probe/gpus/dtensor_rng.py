"""On GPUs, a random DTensor is equal where ranks hold copies and differs where they hold shards.

torch sees to that by moving the offset of a GPU's generator. The CPU's has none, and torch leaves each rank to itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import Function, wrap
from distlab.probe.gpus.rng import generators
from distlab.probe.patching import when_imported

_SEEDS = 2**31


class _Tracker:
    """Each operation takes one number from the GPU's generator, whatever the size of this rank's shard."""

    distribute_region_enabled = True

    def __init__(self, device_mesh: Any = None, run_state_sync: bool = True) -> None:
        self._generator = generators[node.current]
        if run_state_sync:
            dist.broadcast(state := self._generator.get_state(), 0)
            self._generator.set_state(state)

    def _manual_seed(self, parallel_seed: int) -> None:
        self._generator.manual_seed(parallel_seed)

    @contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        seed = int(torch.randint(_SEEDS, (), generator=generator or self._generator, device="cpu"))
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed + _number_of_shard(spec))
        try:
            yield
        finally:
            torch.default_generator.set_state(before)


def _number_of_shard(spec: Any) -> int:
    number = 0
    for placement, size, place in zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate() or (), strict=False):
        if not (placement.is_replicate() or placement.is_partial()):
            number = number * size + place
    return number


def _patch(package: Any) -> None:
    random = getattr(package, "_random", None)
    # Up to torch 2.5, tensor parallelism has a tracker of its own.
    if random is None or hasattr(random, "TensorParallelRNGTracker"):
        return
    random.OffsetBasedRNGTracker = _Tracker

    @wrap(random, "_get_device_handle")
    def _(original: Function) -> Function:
        return lambda device_type="cuda": torch.cuda if node.initialized else original(device_type)

    # Activation checkpointing restores only the CPU's generator, so dropout must go on drawing from that.
    operations = package.DTensor._op_dispatcher._random_ops
    operations -= {each for each in operations if "dropout" in str(each) or "bernoulli" in str(each)}


def install() -> None:
    when_imported("torch.distributed.tensor", _patch)

"""torch's default random generators. A tensor on a GPU draws from that GPU's, and leaves the CPU's as it was."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from distlab.probe.training import tensors

CPU = 0


def of_gpus() -> tuple[Any, ...]:
    """Reading or seeding one starts nothing on its GPU. There are none until the job has started CUDA itself."""
    is_usable = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    return tuple(torch.cuda.default_generators) if is_usable else ()


def every() -> tuple[Any, ...]:
    return torch.default_generator, *of_gpus()


def states() -> list[str]:
    """A digest for each of `every`."""
    held = [each.get_state() for each in every()]
    return [tensors.digest(tensors.memory_of(each)) for each in held]


def joined(digests: list[str], places: Iterable[int]) -> str:
    """One digest of some of them. It does not depend on which GPU a rank has."""
    chosen = [digests[place] for place in sorted(places) if place < len(digests)]
    return tensors.digest("".join(chosen).encode()) if len(chosen) > 1 else "".join(chosen)

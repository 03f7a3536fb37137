"""Gives an unseeded job the same data and the same weights in every run and on every rank."""

from __future__ import annotations

import random

from distlab.probe.patching import when_imported


def install(seed: int = 0) -> None:
    """A seed that the job sets itself comes later, and wins."""
    random.seed(seed)
    when_imported("numpy.random", lambda numpy_random: numpy_random.seed(seed))
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))
    # This waits until the job starts CUDA.
    when_imported("torch", lambda torch: torch.cuda.manual_seed_all(seed))

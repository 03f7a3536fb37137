"""`gpus: simulated`: the node appears to have GPUs, while tensors stay on the CPU and NCCL is gloo.

The other modules of this package import torch, so they load only once the job has imported it.
"""

from __future__ import annotations

from distlab.probe.patching import when_imported
from distlab.protocol.events import NotSimulated

EVIDENCE = (NotSimulated,)

_installed = False


def install(count: int) -> None:
    """Gives this process `count` GPUs, whether or not it has imported torch yet."""
    global _installed
    if not _installed:
        _installed = True
        when_imported("torch", lambda _: _simulate(count))


def _simulate(count: int) -> None:
    from distlab.probe.gpus import (
        attention,
        checkpoints,
        deepspeed,
        devices,
        dtensor_rng,
        groups,
        limits,
        memory,
        models,
        nccl_calls,
        nccl_functional,
        products,
        queries,
        rng,
        streams,
        tensors,
        torchtitan,
    )

    devices.node.count = count
    # First, so that what the others imitate replaces its refusal.
    limits.install()
    nccl = (groups, nccl_calls, nccl_functional)
    for part in (
        queries,
        memory,
        streams,
        rng,
        dtensor_rng,
        tensors,
        checkpoints,
        *nccl,
        models,
        attention,
        products,
        deepspeed,
        torchtitan,
    ):
        part.install()

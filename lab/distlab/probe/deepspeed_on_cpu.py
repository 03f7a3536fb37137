"""On a CPU, DeepSpeed first compiles an all-reduce for inference, which takes minutes on every node of every run."""

from __future__ import annotations

from distlab.probe.patching import when_imported


def install() -> None:
    """It then uses torch's all-reduce, as it does on a machine with no compiler."""
    when_imported("deepspeed.comm.torch", lambda module: setattr(module, "build_shm_op", lambda: None))

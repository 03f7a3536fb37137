"""The launchers by name."""

from __future__ import annotations

import importlib

from distlab.launchers.base import Launcher, Layout

LAUNCHERS = {
    "torchrun": "torchrun:TorchrunLauncher",
    "env": "env:EnvLauncher",
    "per-node": "per_node:PerNodeLauncher",
    "slurm": "slurm.tasks:SlurmLauncher",
    "sbatch": "slurm.sbatch:SbatchLauncher",
    "ray": "ray:RayLauncher",
    "hivemind": "hivemind:HivemindLauncher",
}


def make_launcher(layout: Layout) -> Launcher:
    module, _, kind = LAUNCHERS[layout.job.launcher].partition(":")
    launcher: Launcher = getattr(importlib.import_module(f"distlab.launchers.{module}"), kind)(layout)
    return launcher

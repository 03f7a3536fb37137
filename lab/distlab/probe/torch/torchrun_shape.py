"""Gives a torchrun that the job starts itself the lab's shape, wherever in a script its own flags are spelled."""

from __future__ import annotations

import os

from distlab.probe.patching import before_call, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NODES, RANKS_PER_NODE = "DISTLAB_TORCHRUN_NODES", "DISTLAB_TORCHRUN_RANKS"
"""The variables that say what to change."""


def install() -> None:
    if NODES in os.environ or RANKS_PER_NODE in os.environ:
        when_imported("torch.distributed.launcher.api", lambda api: before_call(api, "launch_agent", _reshape))


def _reshape(config: Any, *_: object, **__: object) -> None:
    if nodes := os.environ.get(NODES):
        config.min_nodes, config.max_nodes = min(config.min_nodes, int(nodes)), min(config.max_nodes, int(nodes))
    if ranks := os.environ.get(RANKS_PER_NODE):
        config.nproc_per_node = int(ranks)

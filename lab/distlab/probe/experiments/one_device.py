"""Lets a job run as one process although its source names a number of nodes and of devices."""

from __future__ import annotations

import functools

from distlab.probe.patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


@functools.cache
def install() -> None:
    """For Lightning's `Trainer` and `Fabric`, which refuse a cluster of another shape."""
    for module, name in _CONNECTORS.items():
        when_imported(module, functools.partial(_ask_for_one, name))


def _ask_for_one(name: str, module: Any) -> None:
    connector = getattr(module, name)
    original = connector.__init__

    @functools.wraps(original)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs | {each: 1 for each in ("devices", "num_nodes") if each in kwargs})

    connector.__init__ = __init__

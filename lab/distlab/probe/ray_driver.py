"""Has a script that was written to start its own Ray join the lab's cluster."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Ray refuses these when it joins a cluster that is already running.
_FOR_A_NEW_CLUSTER = (
    "num_cpus",
    "num_gpus",
    "resources",
    "labels",
    "object_store_memory",
    "_system_config",
    "_enable_object_reconstruction",
    "_node_name",
    "_temp_dir",
)


def install() -> None:
    when_imported("ray", _patch)


def _patch(ray: Any) -> None:
    import functools

    original = ray.init

    @functools.wraps(original)
    def init(address: str | None = None, **kwargs: Any) -> Any:
        if address is None and "RAY_ADDRESS" in os.environ:
            if dropped := [name for name in _FOR_A_NEW_CLUSTER if kwargs.pop(name, None) is not None]:
                message = (
                    f"ray.init() joined the lab's cluster without its {' and '.join(dropped)}, which only a new "
                    "local Ray takes. Size the nodes with --ranks-per-node, --gpus and the job's `options`"
                )
                channel.send("remark", kind="launcher", message=message)
        return original(address, **kwargs)

    ray.init = ray._private.worker.init = init

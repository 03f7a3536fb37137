"""Has a script that was written to start its own Ray join the lab's cluster, and speaks up for failed trials."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.patching import before_call, when_imported
from distlab.protocol.events import Remark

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
_NOT_SHARED = "Unable to set up cluster storage"


def install() -> None:
    when_imported("ray", _patch)
    when_imported("ray.tune.analysis.experiment_analysis", _watch_experiments)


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
                channel.emit(Remark(kind="launcher", message=message))
        return original(address, **kwargs)

    ray.init = ray._private.worker.init = init


def _watch_experiments(module: Any) -> None:
    """Tune returns normally whatever became of its trials, and a script that never looks exits with 0."""

    def on_results(*_: Any, trials: list[Any] | None = None, **__: Any) -> None:
        if failed := [trial for trial in trials or () if trial.status == "ERROR"]:
            message = f"{len(failed)} of {len(trials or ())} Tune trials ended in error. {_describe(failed[0])}"
            channel.emit(Remark(kind="failed-trials", message=message))

    before_call(module.ExperimentAnalysis, "__init__", on_results)


def _describe(trial: Any) -> str:
    import re

    import ray

    try:
        with open(trial.error_file, encoding="utf-8", errors="replace") as file:
            text = file.read().rpartition("Failure # ")[2]
    except (OSError, TypeError):
        return f"The first was {trial}"
    named = {node["NodeManagerAddress"]: node["NodeManagerHostname"] for node in ray.nodes()}
    nodes = [named[address] for address in re.findall(r"\d+\.\d+\.\d+\.\d+", text) if address in named]
    errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", text, re.MULTILINE) or text.splitlines()[1:2]
    reason = "".join(errors[-1:])[:300]
    if _NOT_SHARED in text:
        storage = os.path.relpath(trial.storage.storage_fs_path)
        storage = trial.storage.storage_fs_path if storage.startswith("..") else storage
        reason = f"it could not see the storage path; pass --shared {storage} if the real cluster shares it"
    return f"Tune trial {trial}{f' on {nodes[0]}' if nodes else ''} failed: {reason}"

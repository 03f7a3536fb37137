"""torchtitan captures its step in a CUDA graph by default. Here it runs eagerly, as it does on other GPUs."""

from __future__ import annotations

from typing import Any

from distlab.probe.gpus.patching import returning, wrap
from distlab.probe.patching import when_imported


def _stay_eager(module: Any) -> None:
    if hasattr(module, "cuda_graphs_supported"):
        module.cuda_graphs_supported = returning(False)
    else:
        wrap(module, "wrap_with_cuda_graph")(lambda _: lambda function, *args, **kwargs: function)


def install() -> None:
    for name in ("cudagraph", "cuda_graph"):
        when_imported(f"torchtitan.distributed.{name}", _stay_eager)

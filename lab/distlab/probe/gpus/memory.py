"""Memory statistics. A simulated GPU's tensors are in the process, so it reports the process's size."""

from __future__ import annotations

import os
import resource
from typing import Any

import torch

from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import accelerator, provide, returning

TOTAL_BYTES = 80 << 30

_SIZES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_OTHER_GAUGES = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_COUNTERS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")
_WITHOUT_EFFECT = (
    "empty_cache",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
)


def current_bytes(device: Any = None) -> int:
    node.index(device)
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(device: Any = None) -> int:
    return max(current_bytes(device), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return max(0, TOTAL_BYTES - current_bytes(device)), TOTAL_BYTES


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    current, peak = current_bytes(device), peak_bytes(device)
    size = {"current": current, "peak": peak, "allocated": peak, "freed": peak - current}
    zero = dict.fromkeys(size, 0)
    stats: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
    for name in (*_SIZES, *_OTHER_GAUGES):
        gauge = size if name in _SIZES else zero
        stats[name] = {"all": dict(gauge), "large_pool": dict(gauge), "small_pool": dict(zero)}
    return stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"Simulated GPU {node.index(device)}: the process holds {current_bytes(device) >> 20} MiB\n"


def install() -> None:
    # torch's own `memory_stats` flattens the nested form.
    provide(
        torch.cuda,
        memory_stats_as_nested_dict=memory_stats_as_nested_dict,
        memory_summary=memory_summary,
        mem_get_info=mem_get_info,
        device_memory_used=current_bytes,
        memory_usage=returning(0),
        memory_snapshot=lambda *args, **kwargs: [],
        get_allocator_backend=returning("native"),
        get_per_process_memory_fraction=returning(1.0),
    )
    provide(accelerator, memory_stats=torch.cuda.memory_stats, get_memory_info=mem_get_info)
    for package in (torch.cuda, accelerator):
        provide(
            package,
            memory_allocated=current_bytes,
            memory_reserved=current_bytes,
            max_memory_allocated=peak_bytes,
            max_memory_reserved=peak_bytes,
            **{name: returning() for name in _WITHOUT_EFFECT if hasattr(package, name)},
        )

"""What `torch.cuda` and `torch.accelerator` say about the GPUs, and how a job chooses one."""

from __future__ import annotations

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from distlab.probe.gpus.devices import CPU, UUID_PREFIX, node
from distlab.probe.gpus.memory import TOTAL_BYTES
from distlab.probe.gpus.nccl_works import wait_for_all
from distlab.probe.gpus.patching import Function, accelerator, job_is_asking, provide, returning, wrap

NAME = "distlab simulated GPU"
CAPABILITY = (8, 0)


def is_available() -> bool:
    return job_is_asking() and bool(node.visible())


def device_count() -> int:
    return len(node.visible()) if job_is_asking() else 0


def is_initialized() -> bool:
    return job_is_asking() and node.initialized and not node.forked_after_init


def current_device() -> int:
    return node.index()


def set_device(device: Any) -> None:
    node.choose(device)


def synchronize(device: Any = None) -> None:
    node.index(device)
    wait_for_all()


def init() -> None:
    node.initialize()


def get_device_properties(device: Any = None) -> SimpleNamespace:
    number = node.visible()[node.index(device)]
    return SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=TOTAL_BYTES,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        warp_size=32,
        L2_cache_size=40 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=NAME,
        uuid=f"{UUID_PREFIX}{number:012}".removeprefix("GPU-"),
        pci_bus_id=number,
        pci_device_id=0,
        pci_domain_id=0,
    )


def get_device_name(device: Any = None) -> str:
    node.index(device)
    return NAME


def get_device_capability(device: Any = None) -> tuple[int, int]:
    node.index(device)
    return CAPABILITY


class OnDevice:
    """`torch.cuda.device`: a GPU is the current one for the length of a block."""

    def __init__(self, device: Any) -> None:
        self.idx = device
        self._before: int | None = None

    def __enter__(self) -> None:
        self._before = node.thread.chosen
        if self.idx is not None and self.idx != CPU:
            node.choose(self.idx)

    def __exit__(self, *exception: object) -> None:
        node.thread.chosen = self._before


def install() -> None:
    shared = {"is_available": is_available, "device_count": device_count, "synchronize": synchronize}
    provide(
        torch.cuda,
        **shared,
        is_initialized=is_initialized,
        init=init,
        current_device=current_device,
        set_device=set_device,
        device=OnDevice,
        device_of=lambda obj: nullcontext(),
        get_device_properties=get_device_properties,
        get_device_name=get_device_name,
        get_device_capability=get_device_capability,
        get_arch_list=lambda: ["sm_{}{}".format(*CAPABILITY)],
        is_bf16_supported=returning(True),
        is_tf32_supported=returning(True),
        can_device_access_peer=returning(True),
        is_current_stream_capturing=returning(False),
        get_sync_debug_mode=returning(0),
        set_sync_debug_mode=returning(),
        **{name: returning(0) for name in ("utilization", "temperature", "power_draw", "clock_rate")},
    )
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, returning(0))
    torch.cuda.profiler.start = torch.cuda.profiler.stop = returning()
    provide(
        accelerator,
        **shared,
        current_device_index=current_device,
        current_device_idx=current_device,
        set_device_index=set_device,
        set_device_idx=set_device,
        device_index=OnDevice,
    )
    # torch's own choice of device must be the CPU even where the machine has a real GPU.
    torch._C._get_accelerator = returning(CPU)

    @wrap(accelerator, "current_accelerator")
    def _(original: Function) -> Function:
        def current_accelerator(check_available: bool = False) -> Any:
            if not job_is_asking():
                return None if check_available else original()
            return torch.device("cuda") if node.visible() or not check_available else None

        return current_accelerator

    @wrap(torch, "get_device_module")
    def _(original: Function) -> Function:
        return lambda device=None: torch.cuda if device is None and job_is_asking() else original(device)

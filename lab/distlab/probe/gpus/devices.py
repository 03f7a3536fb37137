"""The node's simulated GPUs, and which of them this process uses."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

CPU = torch.device("cpu")
UUID_PREFIX = "GPU-00000000-0000-0000-0000-"


class _Thread(threading.local):
    chosen: int | None = None
    """As in CUDA, each thread has its own current device."""


class Node:
    """Indices count the visible GPUs, as the job's do."""

    def __init__(self) -> None:
        self.count = 0
        self.thread = _Thread()
        self.used: set[int] = set()
        """The GPUs on which the process has put something."""
        self.has_default_device = False
        self.tensors_copied_at: set[tuple[str, int]] = set()
        """The lines at which `torch.tensor` was given a tensor, whose device it keeps."""
        self.initialized = False
        self.forked_after_init = False
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.forked_after_init = self.initialized
        self.used.clear()

    @property
    def current(self) -> int:
        return self.thread.chosen or 0

    def visible(self) -> list[int]:
        """The node's own numbers of the visible GPUs. As in CUDA, the list ends at its first bad entry."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return list(range(self.count))
        numbers: list[int] = []
        for entry in listed.split(","):
            digits = entry.strip().removeprefix(UUID_PREFIX)
            if not digits.isdecimal() or int(digits) >= self.count:
                break
            if int(digits) in numbers:
                return []
            numbers.append(int(digits))
        return numbers

    def index(self, device: Any = None) -> int:
        """The GPU that an argument names. Raises as CUDA does if the node has no such GPU."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            # The CPU is what `tensor.device` says of a tensor on a simulated GPU.
            device = device.index if device.type == "cuda" else None
        index = self.current if device is None else int(getattr(device, "idx", device))
        visible = len(self.visible())
        if visible == 0:
            raise RuntimeError("No CUDA GPUs are available")
        if not 0 <= index < visible:
            raise getattr(torch, "AcceleratorError", RuntimeError)(
                f"CUDA error: invalid device ordinal (cuda:{index} on {os.uname().nodename}, "
                f"where this process sees {visible} GPU{'s' * (visible != 1)})"
            )
        return index

    def initialize(self) -> None:
        if self.forked_after_init:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        self.initialized = True

    def choose(self, device: Any) -> None:
        if not (isinstance(device, int) and device < 0):
            self.thread.chosen = self.index(device)
            self.initialize()

    def use(self, index: int | None) -> int:
        """Notes that something was put on a GPU, by default the current one."""
        if index is None:
            index = self.thread.chosen or 0
        if index not in self.used:
            self.index(index)
            self.initialize()
            self.used.add(index)
        return index

    def place(self, device: Any) -> int | None:
        """Uses the GPU that a `device` argument names and returns it, or None if it names no GPU."""
        kind = type(device)
        if kind is str and device.startswith("cuda"):
            return self.use(torch.device(device).index)
        if kind is torch.device:
            return self.use(device.index) if device.type == "cuda" else None
        if kind is int or (hasattr(kind, "__index__") and kind.__module__ == "numpy"):
            return self.use(int(device))
        return None

    def only_gpu(self) -> int | None:
        """The GPU that holds this process's tensors, or None if that could be one of several."""
        chosen = self.thread.chosen
        candidates = self.used if chosen is None else self.used | {chosen}
        return next(iter(candidates), 0) if len(candidates) <= 1 else None


node = Node()

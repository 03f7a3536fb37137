"""Windowed averages, and a log that only rank 0 writes."""

from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

WINDOW = 5


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


class Meters:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._windows: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))

    def update(self, values: dict[str, Any]) -> None:
        for name, value in flatten(values):
            self._windows[name].append(value)

    def averages(self) -> dict[str, float]:
        """Over the window and over the ranks, every one of which must call this."""
        names = sorted(self._windows)
        own = [sum(self._windows[name]) / len(self._windows[name]) for name in names]
        means = torch.tensor(own, dtype=torch.float64, device=self._device)
        if dist.is_initialized():
            dist.all_reduce(means)
            means /= dist.get_world_size()
        return dict(zip(names, means.tolist(), strict=True))


class Log:
    def __init__(self, folder: str, steps: int, rank: int) -> None:
        self._steps = steps
        self._writer = SummaryWriter(folder) if rank == 0 else None

    def write(self, step: int, averages: dict[str, float]) -> None:
        if self._writer is None:
            return
        eta = timedelta(seconds=round(averages["time/step"] * (self._steps - step)))
        print(f"step {step}/{self._steps} eta {eta}", *(f"{name} {value:.4f}" for name, value in averages.items()))
        for name, value in averages.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

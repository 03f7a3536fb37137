"""Notes each line that a process prints or writes, and each value that it logs, at the moment that it does so."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from distlab.probe.evaluation import loops
from distlab.probe.training import calls, journal, tensors
from distlab.protocol.evaluation import Logged, Published

_MOST_VALUES = 500

_early: deque[Published] = deque(maxlen=200)
"""What came before the first call of a model, such as a table's header. Most processes never call one."""


def install() -> None:
    loops.install()
    os.register_at_fork(after_in_child=_early.clear)


def publish(record: Published) -> None:
    if sys.is_finalizing() or torch.utils.data.get_worker_info() is not None:
        return
    if not calls.State.has_called_a_model:
        _early.append(record)
        return
    while _early:
        journal.write(_early.popleft())
    record.site, record.is_in_loop = journal.site(), loops.is_inside()
    journal.write(record)


def log(logger: str, values: object) -> None:
    if numbers := dict(islice(_numbers(values, "", 4), _MOST_VALUES)):
        publish(Logged(site=-1, logger=logger, values=numbers))


def _numbers(value: Any, name: str, depth: int) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping) and depth:
        for key, inner in list(value.items()):
            yield from _numbers(inner, f"{name}.{key}" if name else str(key), depth - 1)
        return
    if isinstance(value, torch.Tensor):
        tensor = tensors.readable(value) if tensors.is_eager() else None
        value = tensor.item() if tensor is not None and tensor.numel() == 1 else None
    elif type(value).__module__ == "numpy" and getattr(value, "size", 0) == 1:
        value = value.item()
    if type(value) in (int, float):
        yield name, value

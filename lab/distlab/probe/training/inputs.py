"""Records the rows that models are called with. They show what a rank did with a batch, and stand in for a loader."""

from __future__ import annotations

from typing import Any

import torch

from distlab.probe.patching import guarded
from distlab.probe.training import calls, journal, samples, tensors
from distlab.protocol.training import Call

_MOST_ROWS, _MOST_INPUTS = 1024, 8
_ELEMENTS_OF_A_ROW = 4096


def install() -> None:
    calls.on_call.append(guarded(_on_call))


def _on_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: int) -> None:
    # What another module has worked out is no data.
    data = [each for each in tensors.inside((args, kwargs), 5) if each.ndim and each.numel() and each.grad_fn is None]
    data = [each for each in data if not isinstance(each, torch.nn.Parameter)][:_MOST_INPUTS]
    count = len(data[0]) if data else 0
    columns = [_rows(each) for each in data if len(each) == count]
    record = Call(
        site=site,
        rows="".join(samples.digest(*row) for row in zip(*columns, strict=True)),
        count=count,
        elements=max((each.numel() for each in data), default=0),
        has_gradients=torch.is_grad_enabled(),
        is_training_mode=bool(module.training),
    )
    journal.write(record)


def _rows(tensor: Any) -> list[bytes]:
    rows = tensor.detach()[:_MOST_ROWS]
    if (width := tensor.numel() // len(tensor)) > _ELEMENTS_OF_A_ROW:
        rows = rows.reshape(len(rows), -1)[:, :: 2 * width // _ELEMENTS_OF_A_ROW | 1]
    data = bytes(tensors.memory_of(rows))
    size = len(data) // len(rows)
    return [data[at : at + size] for at in range(0, len(data), size)]

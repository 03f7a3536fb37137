"""Measures of an optimizer's parameters and state, and of a model's buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from distlab.probe.training import steps, tensors, wrappers
from distlab.probe.training.calls import named_parts_of
from distlab.protocol.resume import WEIGHTS, State

Measure = Callable[[Any], "str | float | None"]
_FEW_TENSORS = 8


def _local(value: Any) -> Any:
    tensor = tensors.readable(value) if isinstance(value, torch.Tensor) else None
    return tensor if tensor is not None and tensor.numel() else None


def digest_of(value: Any) -> str | None:
    """A count is the same whether it was loaded as a number or as a tensor."""
    if (tensor := _local(value)) is not None and tensor.numel() > 1:
        return tensors.digest(tensors.glance(tensor))
    number = value if tensor is None else tensor.item()
    return repr(float(number)) if isinstance(number, int | float) else None


def squares_of(value: Any) -> float | None:
    if (tensor := _local(value)) is None or not value.ndim or tensor.dtype not in tensors.FLOATS:
        return None
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=torch.float64).square())


def with_inner(optimizer: Any) -> list[Any]:
    """A wrapper such as ZeRO's or Lookahead keeps the state in an optimizer of its own."""
    inner = (each for each in tensors.attributes_of(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    return [optimizer, *inner]


def state_of(optimizer: Any, measure: Measure) -> State:
    parameters = list(steps.parameters_of(optimizer))
    state: State = {WEIGHTS: [measure(each) for each in parameters]}
    for holder in with_inner(optimizer):
        table = tensors.attributes_of(holder).get("state", {})
        for at, parameter in enumerate(parameters):
            entries = table.get(parameter)
            for key, value in entries.items() if isinstance(entries, dict) else ():
                if (measured := measure(value)) is not None:
                    state.setdefault(str(key), [None] * len(parameters))[at] = measured
    return state


def outcome_of(optimizer: Any) -> str:
    parameters = list(steps.parameters_of(optimizer))
    few = parameters[:: len(parameters) // _FEW_TENSORS + 1]
    return tensors.digest(repr([digest_of(each) for each in few]).encode())


def rates_of(optimizer: Any) -> list[float]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float(each) for each in rates if isinstance(each, int | float | torch.Tensor)]


def named_tensors(module: Any, table: str) -> Iterator[tuple[str, Any]]:
    """Its "_parameters", or those of its "_buffers" that `state_dict` has."""
    for prefix, part in named_parts_of(wrappers.unwrapped(module)):
        unsaved = tensors.attributes_of(part).get("_non_persistent_buffers_set", ())
        for name, tensor in getattr(part, table).items():
            if tensor is not None and name not in unsaved:
                yield wrappers.plain_name(prefix + name), tensor

"""Finds the other copies of a model that a process holds. The lab tells from their sums which is a moving average."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch

from distlab.probe.resume.measures import named_tensors
from distlab.probe.training import tensors

_MOST_COPIES = 16
_CONTAINERS = (dict, list, tuple)


class Followers:
    def __init__(self, parameters: list[Any]) -> None:
        self._parameters = parameters
        self._shapes = [tensors.shape_of(each) for each in parameters]
        own = set(map(id, parameters))
        self._copies = [
            each
            for each in _holders_of_tensors(len(parameters))
            if (pairs := self._paired(each)) and not any(id(copy) in own for copy, _ in pairs)
        ][:_MOST_COPIES]

    def _paired(self, holder: Any) -> list[tuple[Any, Any]]:
        """Each parameter with its copy. A state dict has buffers between them."""
        waiting, pairs = (each for each in _contents(holder) if isinstance(each, torch.Tensor)), []
        for parameter, shape in zip(self._parameters, self._shapes, strict=True):
            if (copy := next((each for each in waiting if tensors.shape_of(each) == shape), None)) is None:
                return []
            pairs.append((copy, parameter))
        return pairs

    def sums(self) -> list[list[float]]:
        return [
            [_sum(pair[side]) for side in (0, 1) for pair in (pairs[0], pairs[len(pairs) // 2])] if pairs else []
            for pairs in map(self._paired, self._copies)
        ]


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, torch.nn.Module):
        return [tensor for table in ("_parameters", "_buffers") for _, tensor in named_tensors(holder, table)]
    return list(tensors.parts_of_container(holder) or ())


def _holders_of_tensors(least: int) -> Iterator[Any]:
    """The outermost modules, and plain containers."""
    modules = []
    for each in gc.get_objects():
        kind = type(each)
        if issubclass(kind, torch.nn.Module) and "_modules" in tensors.attributes_of(each):
            modules.append(each)
        elif issubclass(kind, _CONTAINERS):
            first = next(iter(tensors.parts_of_container(each) or ()), None)
            if issubclass(type(first), torch.Tensor) and least <= len(each) <= 4 * least:
                yield each
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = [each for each in modules if id(each) not in children]
    # A module that a framework trains may hold the average beside the model.
    yield from (*roots, *(child for each in roots for child in each._modules.values() if child is not None))


def _sum(value: Any) -> float:
    """With uneven weights, since the gradients of a softmax's inputs add up to nothing."""
    if (tensor := tensors.readable(value)) is None or tensor.dtype not in tensors.FLOATS or not tensor.numel():
        return 0.0
    elements = tensor.detach().reshape(-1)[: tensors.GLANCE_ELEMENTS].tolist()
    return float(sum(each * (at % 7 + 1) for at, each in enumerate(elements)))

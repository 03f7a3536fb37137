"""Sketches of the weights and gradients that an optimizer holds. Those of a tensor's shards add up to its own."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from distlab.probe.patching import after_call, when_imported
from distlab.probe.training import models, steps, tensors, wrappers
from distlab.probe.training.hooking import Attached
from distlab.protocol.gradients import SKETCH_WIDTH

# Both factors are primes, so a tensor's columns do not fall on one another.
_PERIOD = SKETCH_WIDTH * 2053
_WRAPPER = re.compile(r"(?<![^.])module\.")

_flat_handles = Attached[bool]()


class Piece(NamedTuple):
    """A run of one parameter's elements."""

    name: str
    size: int
    """Of the whole parameter."""
    start: int
    weights: Any
    gradient: Any


def install() -> None:
    def note(_: object, handle: Any, /, *args: object, **kwargs: object) -> None:
        _flat_handles[handle] = True

    when_imported("torch.distributed.fsdp._flat_param", lambda flat: after_call(flat.FlatParamHandle, "__init__", note))


def describe(optimizer: Any) -> list[list[Any]]:
    """As `StepSketch.pieces`."""
    scale = loss_scale(optimizer)
    return [
        [name, size, start, weights.numel(), _sketch(weights, start), _sketch(gradient, start, scale)]
        for name, size, start, weights, gradient in _pieces(optimizer)
    ]


def loss_scale(optimizer: Any) -> float:
    """A fused optimizer is given gradients that are still scaled."""
    scale = getattr(optimizer, "grad_scale", None)
    return float(scale) if isinstance(scale, torch.Tensor) else 1.0


def gradient_norm(optimizer: Any) -> float:
    """Of this process's part of them."""
    gradients = (each.grad for each in steps.parameters_of(optimizer) if each.is_leaf and each.grad is not None)
    parts = (tensors.readable(each.to_dense() if each.is_sparse else each) for each in gradients)
    return math.sqrt(sum(float(each.abs().double().square().sum()) for each in parts if each is not None))


@functools.cache
def _signs() -> Any:
    generator = torch._C.Generator().manual_seed(0)
    return torch.randint(2, (_PERIOD,), generator=generator, device="cpu").double() * 2 - 1


def _sketch(tensor: Any, start: int, scale: float = 1.0) -> list[float]:
    if tensor is None or not tensor.numel():
        return [0.0] * SKETCH_WIDTH
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (tensor.real + tensor.imag if tensor.is_complex() else tensor).reshape(-1)
    folded, done = torch.zeros(_PERIOD, dtype=torch.float64, device="cpu"), 0
    while done < len(flat):
        at = (start + done) % _PERIOD
        part = flat[done : done + _PERIOD - at]
        folded[at : at + len(part)] += part
        done += len(part)
    return list(((folded * _signs()).view(-1, SKETCH_WIDTH).sum(0) / scale).tolist())


def _pieces(optimizer: Any) -> Iterator[Piece]:
    names = {id(slot.find()): slot.name for model in models.trained_by(optimizer) for slot in model.slots}
    flats = [handle.flat_param for handle, _ in _flat_handles.items()]
    views = {
        id(parameter): (size, shard)
        for flat in flats
        for parameter, size, shard in zip(flat._params or (), flat._numels, flat._shard_param_infos, strict=False)
    }
    seen = Counter[str]()
    for place, parameter in enumerate(steps.parameters_of(optimizer)):
        if not parameter.requires_grad or tensors.shape_of(parameter) is None:
            continue
        name = _WRAPPER.sub("", names.get(id(parameter), str(place)))
        if id(parameter) in views:
            size, shard = views[id(parameter)]
            found = [Piece(name, size, shard.intra_param_start_idx or 0, parameter, parameter.grad)]
        elif any(parameter is flat for flat in flats):
            found = list(_of_a_flat_parameter(name.removesuffix("_flat_param"), parameter))
        elif hasattr(parameter, "placements"):
            found = [_of_a_distributed_tensor(name, parameter)]
        else:
            found = [Piece(name, parameter.numel(), 0, parameter, parameter.grad)]
        for piece in found:
            seen[piece.name] += 1
            yield piece if seen[piece.name] == 1 else piece._replace(name=f"{piece.name} #{seen[piece.name]}")


def _of_a_flat_parameter(prefix: str, flat: Any) -> Iterator[Piece]:
    for name, size, shard in zip(flat._fqns, flat._numels, flat._shard_param_infos, strict=True):
        first = shard.offset_in_shard or 0
        part = slice(first, first + (shard.numel_in_shard or 0))
        gradient = None if flat.grad is None else flat.grad[part]
        plain = _WRAPPER.sub("", wrappers.plain_name(prefix + name))
        yield Piece(plain, size, shard.intra_param_start_idx or 0, flat.detach()[part], gradient)


def _of_a_distributed_tensor(name: str, parameter: Any) -> Piece:
    """Only rows are one run of elements. A tensor that is split in another way is gathered."""
    mesh, gradient, size = parameter.device_mesh, parameter.grad, parameter.numel()
    split = [(axis, each) for axis, each in enumerate(parameter.placements) if not each.is_replicate()]
    is_by_rows = len(split) == 1 and split[0][1].is_shard(0)
    if not is_by_rows or (gradient is not None and gradient.placements != parameter.placements):
        return Piece(
            name, size, 0, parameter.detach().full_tensor(), None if gradient is None else gradient.full_tensor()
        )
    axis, rows = split[0][0], parameter.shape[0]
    first_row = min(rows, -(-rows // mesh.size(axis)) * mesh.get_coordinate()[axis])
    local = None if gradient is None else gradient._local_tensor
    return Piece(name, size, first_row * (size // max(rows, 1)), parameter._local_tensor, local)

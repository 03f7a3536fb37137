"""Gives a model the same weights in every run and on every rank, however the job seeds, trains, loads or shards them.

A tensor's values follow from its shape, its own name and the number of the draw. Its path in the model cannot be used,
since a job may wrap the model, or call only a part of it, on one rank and not on several.
"""

from __future__ import annotations

import functools
import math
import zlib
from typing import Any

import torch

from distlab.probe.training import calls, steps, tensors
from distlab.probe.training.hooking import shielded

# Large enough that samples get very different outputs, so that a wrong mean differs in the digits that are printed.
# A later draw is made because a difference may be hidden, and is larger still.
_GAIN = 1.5
_before_step: list[tuple[Any, Any]] = []
_constants: dict[tuple[str, tuple[int, ...]], Any] = {}


def undo_steps() -> None:
    """For the parameters that belong to no module that is called."""
    steps.before_step.append(shielded(_save))
    steps.after_update.append(shielded(_restore))


def _save(optimizer: Any) -> None:
    parts = (tensors.readable(each) for each in steps.parameters_of(optimizer) if tensors.shape_of(each) is not None)
    _before_step[:] = [(each.data, each.data.clone()) for each in parts if each is not None]


def _restore(_: object) -> None:
    while _before_step:
        data, saved = _before_step.pop()
        if data.untyped_storage().nbytes():
            data.copy_(saved)


def is_sharded(module: Any) -> bool:
    return any(
        _flat_parameter(part) is not None or any(hasattr(each, "placements") for each in part._parameters.values())
        for part in calls.parts_of(module)
    )


def hold(module: Any, draw: int) -> bool:
    """Sets all its parameters, unseen by autograd. False if some are out of reach."""
    is_held = True
    for part in calls.parts_of(module):
        if (flat := _flat_parameter(part)) is not None:
            _hold_flat(flat, draw)
        for name, parameter in part._parameters.items():
            if parameter is None or tensors.shape_of(parameter) is None or not parameter.is_floating_point():
                continue
            own = tensors.attributes_of(parameter)
            if own.get("_is_flat_param") or own.get("_fsdp_flattened"):
                continue
            if "ds_id" in own or (local := tensors.readable(parameter)) is None:
                is_held = False
            elif local.numel():
                local.data.copy_(_local_part(parameter, _values(name, tuple(parameter.shape), draw, local.data)))
    return is_held


def _flat_parameter(module: Any) -> Any:
    return getattr(tensors.attributes_of(module).get("_handle"), "flat_param", None)


def _hold_flat(flat: Any, draw: int) -> None:
    """The first FSDP keeps a slice of all of a unit's parameters in a row."""
    shard = getattr(flat, "_local_shard", flat).data
    for about, shape, place in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
        if place.in_shard:
            own = shard[place.offset_in_shard : place.offset_in_shard + place.numel_in_shard]
            values = _values(about.param_name, tuple(shape), draw, own).reshape(-1)
            own.copy_(values[place.intra_param_start_idx : place.intra_param_end_idx + 1])


def _local_part(parameter: Any, whole: Any) -> Any:
    if not hasattr(parameter, "placements"):
        return whole
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, start = compute_local_shape_and_global_offset(whole.shape, parameter.device_mesh, parameter.placements)
    return whole[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))]


def _values(name: str, shape: tuple[int, ...], draw: int, present: Any) -> Any:
    if len(shape) > 1 or name.startswith(("weight", "bias")):
        return _drawn(name, shape, draw)
    # A temperature or a scale may have to stay near the value that the job gave it.
    if (name, shape) not in _constants:
        first = present.reshape(-1)[0].item()
        _constants[name, shape] = torch.full(shape, first, device="cpu") if (present == first).all() else None
    return _drawn(name, shape, draw) if _constants[name, shape] is None else _constants[name, shape]


@functools.cache
def _drawn(name: str, shape: tuple[int, ...], draw: int) -> Any:
    generator = torch.Generator().manual_seed(zlib.crc32(repr((name, shape, draw)).encode()))
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if len(shape) > 1:
        return noise * (_GAIN + max(draw, 0)) / math.sqrt(math.prod(shape[1:]))
    return 0.1 * noise + (0.0 if name.startswith("bias") else 1.0)

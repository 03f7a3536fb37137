"""Knows which ranks DDP, FSDP and DTensor give a copy of a tensor."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch

from distlab.probe.training.calls import parts_of
from distlab.probe.training.hooking import Attached, around
from distlab.probe.training.tensors import attributes_of
from distlab.protocol.codes import Keeper

_NAMES_OF_WRAPPED = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")


@dataclass
class _Wrapping:
    ranks: list[int]
    synchronised: set[int]
    ignored: set[int]
    """Both hold ids of tensors."""
    sends_buffers: bool


_wrappings = Attached[_Wrapping]()


def install() -> None:
    if torch.distributed.is_available():
        around(torch.nn.parallel.DistributedDataParallel, "__init__", lambda args, _: args[0], _on_wrapping)


def ranks_of(group: Any) -> list[int]:
    return sorted(torch.distributed.get_process_group_ranks(group))


def wrapped_modules() -> list[Any]:
    return [module for module, _ in _wrappings.items()]


def forget() -> None:
    _wrappings.clear()


def _on_wrapping(ddp: Any, _: object, error: BaseException | None) -> None:
    if error is None:
        named = [*ddp.module.named_parameters(), *ddp.module.named_buffers()]
        ignored = {id(each) for name, each in named if name in ddp.parameters_to_ignore}
        own = attributes_of(ddp)
        sends_buffers = bool(own.get("forward_sync_buffers", own.get("broadcast_buffers")))
        synchronised = {id(each) for _, each in named} - ignored
        _wrappings[ddp.module] = _Wrapping(ranks_of(ddp.process_group), synchronised, ignored, sends_buffers)


def plain_name(name: str) -> str:
    for wrapped in _NAMES_OF_WRAPPED:
        name = name.replace(wrapped, "")
    return name


def unwrapped(module: Any) -> Any:
    """What a wrapper such as DDP holds, so that tensors have the names that the job gave them."""
    # A scripted module's tables are no dicts.
    while list(children := dict(module._modules.items())) in (["module"], ["_orig_mod"]) and not module._parameters:
        (module,) = children.values()
    return module


class Keepers:
    """Answers for the tensors of one module, as things stand."""

    def __init__(self, root: Any) -> None:
        self._wrappings = _wrappings.items()[::-1]
        self._around = {id(part): each for module, each in self._wrappings[::-1] for part in parts_of(module)}
        self._flat_copies = _copies_under_fsdp(root) if root is not None else None

    def sends_buffers(self, holder: Any) -> bool:
        return id(holder) in self._around and self._around[id(holder)].sends_buffers

    def of(self, tensor: Any, holder: Any) -> tuple[Keeper, list[int] | None]:
        own = attributes_of(tensor)
        if hasattr(tensor, "placements") and hasattr(tensor, "device_mesh"):
            return "sharded", _copies_in_mesh(tensor)
        if own.get("_is_flat_param") or own.get("_fsdp_flattened"):
            return "sharded", self._flat_copies
        if "ds_id" in own or own.get("tensor_model_parallel"):
            return "sharded", None
        for _, wrapping in self._wrappings:
            if id(tensor) in wrapping.ignored:
                return "sharded", None
            if id(tensor) in wrapping.synchronised:
                return "ddp", wrapping.ranks
        return ("added", self._around[id(holder)].ranks) if id(holder) in self._around else ("none", None)


def _copies_in_mesh(tensor: Any) -> list[int] | None:
    """A tensor that is replicated over a mesh for tensor parallelism is in the job's hands, as DDP's is."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    place = tuple(
        slice(None) if each.is_replicate() else at for each, at in zip(tensor.placements, coordinate, strict=True)
    )
    return sorted(mesh.mesh[place].reshape(-1).tolist())


def _copies_under_fsdp(root: Any) -> list[int] | None:
    """None unless all the units of a model are spread in one way."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    found = set()
    for unit in parts_of(root) if fsdp else ():
        if fsdp and isinstance(unit, fsdp.FullyShardedDataParallel):
            is_whole = unit.sharding_strategy is fsdp.ShardingStrategy.NO_SHARD
            group = attributes_of(unit).get("_inter_node_pg") or (unit.process_group if is_whole else None)
            found.add(tuple(ranks_of(group)) if group else ())
    return list(found.pop()) or None if len(found) == 1 else None

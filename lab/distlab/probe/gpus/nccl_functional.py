"""NCCL's dtypes and means for the functional collectives, which DTensor uses. They reach a group from C++."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from distlab.probe.gpus import groups
from distlab.probe.gpus.nccl_values import GLOO_DTYPES, carried, is_as_in_gloo, reduction, write
from distlab.probe.gpus.patching import Function
from distlab.probe.torch.dispatch import intercept

_NAMESPACE = "_c10d_functional"


def _nccl_group(named: Any) -> Any:
    if isinstance(named, str):
        named = torch._C._distributed_c10d._resolve_process_group(named)
    return named if isinstance(named, dist.ProcessGroup) and groups.is_nccl(named) else None


def _awaited(tensor: Any) -> Any:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def _reducing(operator: Function, tensor: Any, op: Any, *rest: Any) -> Any:
    is_plain = not isinstance(op, str) or is_as_in_gloo(op.upper(), tensor.dtype)
    if is_plain or not tensor.is_cpu or (group := _nccl_group(rest[-1])) is None:
        return operator(tensor, op, *rest)
    plan = reduction(op.upper(), tensor, group.size())
    total = operator(plan.before(tensor) if plan.before else tensor, plan.op.lower(), *rest)
    return plan.after(_awaited(total)) if plan.after else total


def _reducing_and_scattering(operator: Function, tensor: Any, op: Any, ranks: int, named: Any) -> Any:
    """The gloo of torch 2.8 sums here, whatever it is asked for."""
    if op in ("sum", "avg") or not tensor.is_cpu or (group := _nccl_group(named)) is None:
        return _reducing(operator, tensor, op, ranks, named)
    return _awaited(torch.ops._c10d_functional.all_reduce(tensor, op, named)).chunk(ranks)[group.rank()].clone()


def _is_plain(tensors: list[Any], op: Any) -> bool:
    return op == "sum" and all(each.dtype in GLOO_DTYPES for each in tensors)


def _one_by_one(single: str, operator: Function, tensors: list[Any], op: Any, *rest: Any) -> Any:
    if _is_plain(tensors, op) or _nccl_group(rest[-1]) is None:
        return operator(tensors, op, *rest)
    return [getattr(torch.ops._c10d_functional, single)(each, op, *rest) for each in tensors]


def _in_place(operator: Function, given: Any, op: Any, named: Any) -> Any:
    tensors = given if isinstance(given, list) else [given]
    if _is_plain(tensors, op) or _nccl_group(named) is None:
        return operator(given, op, named)
    for each in tensors:
        write(each, _awaited(torch.ops._c10d_functional.all_reduce(each, op, named)))
    return given


def _copying(operator: Function, tensor: Any, *rest: Any) -> Any:
    if tensor.dtype in GLOO_DTYPES or tensor.is_complex() or not tensor.is_cpu or _nccl_group(rest[-1]) is None:
        return operator(tensor, *rest)
    # A view shares its storage, by which torch finds the work to wait for.
    return operator(carried(tensor), *rest).view(tensor.dtype)


def install() -> None:
    if dist.is_available():
        intercept(_NAMESPACE, "all_reduce", _reducing)
        intercept(_NAMESPACE, "reduce_scatter_tensor", _reducing_and_scattering)
        for name in ("all_reduce", "reduce_scatter_tensor"):
            intercept(_NAMESPACE, f"{name}_coalesced", partial(_one_by_one, name))
        for name in ("all_reduce_", "all_reduce_coalesced_"):
            intercept(_NAMESPACE, name, _in_place)
        for name in ("all_gather_into_tensor", "all_to_all_single", "broadcast"):
            intercept(_NAMESPACE, name, _copying)

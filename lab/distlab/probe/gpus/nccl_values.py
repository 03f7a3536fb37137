"""How gloo carries NCCL's dtypes, and arrives at the values of NCCL's reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

GLOO_DTYPES = frozenset(
    (torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
)
_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def _writable(tensor: Any) -> Any:
    """The same memory. Outside inference mode, as in gloo's threads, a tensor that was made in it cannot be written."""
    if type(tensor) is not torch.Tensor or not tensor.is_inference() or tensor.layout != torch.strided:
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def carried(tensor: Any) -> Any:
    """The same memory, in a dtype that gloo can copy."""
    tensor = _writable(tensor)
    if tensor.dtype in GLOO_DTYPES:
        return tensor
    with torch.inference_mode(False):
        return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data.view(_OF_SIZE[tensor.itemsize])


def flat(tensor: Any) -> Any:
    """A dense tensor's memory, in its order. That is all that NCCL sees."""
    with torch.inference_mode(False):
        return tensor.data.as_strided([tensor.numel()], [1])


def write(target: Any, values: Any) -> None:
    """As a collective does, it leaves autograd out."""
    _writable(target).data.copy_(values.view(target.shape))


class Reduction(NamedTuple):
    """gloo reduces `before` of each rank's tensor by `op`, and `after` of that is NCCL's result."""

    op: str
    before: Callable[[Any], Any] | None = None
    after: Callable[[Any], Any] | None = None


def is_as_in_gloo(op: str, dtype: Any) -> bool:
    differing = ("AVG", "PREMUL_SUM", *(("MIN", "MAX") if dtype.is_floating_point else ()))
    return dtype in GLOO_DTYPES and op not in differing


def _passing_over_nans(op: str, own: Any) -> Reduction:
    """NCCL's minimum or maximum is NaN only where every rank has NaN."""
    neutral = math.inf if op == "MIN" else -math.inf
    nans = own.isnan()
    return Reduction(
        op,
        lambda each: each.masked_fill(nans, neutral),
        lambda total: total.masked_fill(nans & (total == neutral), math.nan),
    )


def reduction(op: str, own: Any, ranks: int, factor: Any = None) -> Reduction:
    dtype = own.dtype
    if dtype == torch.bool:
        return Reduction({"SUM": "MAX"}.get(op, op), lambda each: each.to(torch.uint8), lambda total: total.bool())
    if op == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
        return Reduction("SUM", after=lambda total: total.long().div(ranks, rounding_mode="trunc").to(dtype))
    # NCCL scales first, so that the mean of large halves does not overflow.
    scale = {"AVG": 1 / ranks, "PREMUL_SUM": factor}.get(op)
    if dtype.is_floating_point and dtype.itemsize == 1:
        most = torch.finfo(dtype).max
        return Reduction(
            op if scale is None else "SUM",
            lambda each: each.float() * (scale or 1),
            lambda total: total.clamp(-most, most).to(dtype),
        )
    if op in ("MIN", "MAX") and dtype.is_floating_point:
        return _passing_over_nans(op, own)
    if scale is None:
        return Reduction(op)
    return Reduction("SUM", lambda each: each * (scale.reshape(()) if torch.is_tensor(scale) else scale))

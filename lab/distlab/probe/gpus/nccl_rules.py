"""What torch's NCCL backend refuses and gloo takes, with its errors."""

from __future__ import annotations

from typing import Any

import torch

from distlab.probe.gpus.residence import is_dense

_SCALABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_NEVER_TAKEN = {torch.int16: "Short", torch.uint16: "UInt16"}


def check_dtype(tensor: Any) -> None:
    """Types that only some releases take are let through."""
    if tensor.dtype in _NEVER_TAKEN:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {_NEVER_TAKEN[tensor.dtype]}")


def check_tensor(tensor: Any) -> None:
    check_dtype(tensor)
    if tensor.layout != torch.strided:
        raise ValueError("Tensors must be CUDA and dense")
    layout = _LAYOUTS.get(tensor.ndim, torch.contiguous_format)
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=layout)):
        raise ValueError("Tensors must be contiguous")


def check_message(tensor: Any) -> None:
    check_dtype(tensor)
    if not is_dense(tensor):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")


def check_reduction(tensor: Any, op: str) -> None:
    if str(tensor.dtype).endswith(("fnuz", "e8m0fnu")):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    check_dtype(tensor)
    if tensor.is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead.")
    if op in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL")
    if op == "AVG" and tensor.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op == "PREMUL_SUM" and tensor.dtype not in _SCALABLE and not tensor.is_complex():
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")


def check_gathering(whole: Any, part: Any, ranks: int) -> None:
    check_tensor(whole)
    check_tensor(part)
    if whole.dtype != part.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != part.numel() * ranks:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")


def check_scattering(whole: Any, part: Any, ranks: int) -> None:
    if whole.dtype != part.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if whole.numel() != part.numel() * ranks:
        raise ValueError("input tensor must be the same size as output size times world size")

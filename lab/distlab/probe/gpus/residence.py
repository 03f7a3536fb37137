"""The little that is known of where a tensor would be: on a GPU, if it was made there or is part of a moved module."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# On the storage, which views share and which no checkpoint's bytes show.
_MARK = "_distlab_gpu"


def _storage_of(tensor: Any) -> Any:
    # A sparse tensor has none, and nor has one inside `torch.func`.
    with contextlib.suppress(RuntimeError):
        return tensor.untyped_storage() if type(tensor) in _PLAIN else None


def settle(tensor: Any, gpu: int) -> None:
    if (storage := _storage_of(tensor)) is not None:
        setattr(storage, _MARK, gpu)


def note_copy_to_the_cpu(tensor: Any) -> None:
    """The copy is the tensor itself, so from now on a checkpoint may hold either."""
    if hasattr(storage := _storage_of(tensor), _MARK):
        setattr(storage, _MARK, None)


def gpu_of(storage: Any) -> int | None:
    return getattr(storage, _MARK, None)


def is_dense(tensor: Any) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return bool(tensor.layout == torch.strided)
    return bool(tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous())


def after_a_move(tensor: Any) -> Any:
    """A real copy to a GPU leaves out the gaps of a view, and NCCL and `view` rely on that."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or is_dense(tensor):
        return tensor
    return tensor if hasattr(_storage_of(tensor), _MARK) else tensor.contiguous()

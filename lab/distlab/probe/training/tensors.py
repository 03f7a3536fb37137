"""Digests of tensors, made without changing them and without drawing a random number."""

from __future__ import annotations

import contextlib
import ctypes
import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch

from distlab.protocol.training import WIDTH

GLANCE_ELEMENTS = 2048
# Few pieces, since each is a miss of the cache.
_PIECES, _PIECE = 16, 32
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MOST_PARTS = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def is_eager() -> bool:
    """Whether tensors hold real values, and an operation of the probe's would be recorded or counted nowhere."""
    native = torch._C
    return not (native._len_torch_dispatch_stack() or native._are_functorch_transforms_active() or native._is_tracing())


def readable(tensor: Any) -> Any:
    """A tensor with memory of its own, or a distributed one's local part. None for any other."""
    while type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        # The second is the result of a functional collective, which may be under way.
        if (tensor := getattr(tensor, "_local_tensor", None)) is None or hasattr(tensor, "trigger_wait"):
            return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    if not tensor.is_cpu and (tensor.device.type != "cuda" or torch.cuda.is_current_stream_capturing()):
        return None
    # FSDP frees the storage under a parameter, and leaves its shape.
    return tensor if tensor.untyped_storage().nbytes() or not tensor.numel() else None


def shape_of(parameter: Any) -> tuple[int, ...] | None:
    """None for one of a lazy module that has not been called yet."""
    return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def inside(value: Any, depth: int = 4) -> Iterator[Any]:
    """The readable tensors in the arguments or the result of a call."""
    if isinstance(value, torch.Tensor):
        if (tensor := readable(value)) is not None:
            yield tensor
    elif depth and not isinstance(value, torch.nn.Module):
        for part in islice(parts_of_container(value) or (), _MOST_PARTS):
            yield from inside(part, depth - 1)


def parts_of_container(value: Any) -> Iterable[Any] | None:
    """Read without calling a method of the job's. None if it is nothing that can be looked into."""
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list):
        return list.__iter__(value)
    if isinstance(value, tuple):
        return tuple.__iter__(value)
    if callable(value) or isinstance(value, ModuleType):
        return None
    return attributes_of(value).values() or _slots_of(value) or None


def _slots_of(value: object) -> list[Any]:
    found = []
    for kind in type(value).__mro__:
        for member in vars(kind).values() if "__slots__" in vars(kind) else ():
            with contextlib.suppress(AttributeError):
                found += [member.__get__(value)] if isinstance(member, MemberDescriptorType) else []
    return found


def attributes_of(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def address_of(tensor: Any) -> int:
    """Asked of the class, since Accelerate sets `data_ptr` to a number on what stands in for a weight under FSDP2."""
    return int(torch.Tensor.data_ptr(tensor))


def memory_of(tensor: Any) -> Any:
    """The bytes of a readable tensor. They are not copied if they lie in order, so use them at once."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
        return ctypes.string_at(address_of(tensor), tensor.nbytes)
    return (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor)) if tensor.numel() else b""


def glance(tensor: Any) -> bytes:
    """The bytes of a small tensor, or of pieces spread over a large one."""
    if (count := tensor.numel()) <= GLANCE_ELEMENTS:
        return bytes(memory_of(tensor))
    # An odd stride does not stay in one column.
    stride = (count - _PIECE) // _PIECES - 1 | 1
    if not (tensor.is_cpu and tensor.is_contiguous()):
        flat = tensor.detach().reshape(-1).contiguous()
        return bytes(memory_of(flat.as_strided((_PIECES, _PIECE), (stride, 1))))
    size, memory = tensor.element_size(), memory_of(tensor)
    return b"".join([memory[at : at + _PIECE * size] for at in range(0, _PIECES * stride * size, stride * size)])


def digest(data: Any) -> str:
    return f"{zlib.crc32(data):0{WIDTH}x}"


def are_finite(data: bytes, dtype: Any) -> bool:
    return not data or bool(torch.frombuffer(bytearray(data), dtype=dtype).isfinite().all())


def is_finite(tensor: Any) -> bool:
    """The sum is the quick test, though it can overflow by itself."""
    tensor = tensor.detach()
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def sum_of_squares(tensor: Any) -> float:
    flat = tensor.detach().reshape(-1)
    if flat.dtype in (torch.float32, torch.float64):
        return float(torch.dot(flat, flat))
    return float(torch.linalg.vector_norm(flat, dtype=torch.float32).square())

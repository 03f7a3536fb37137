"""A draw is one batch that a job takes from a source: a loader, or a line of its own that makes a batch's tensor.

Ranks keep their first draws. One process is given them in the place of its own, joined as its trials say.
"""

from __future__ import annotations

import ctypes
import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from distlab.probe.patching import raise_if_the_jobs
from distlab.probe.training import tensors

Key = tuple[Any, ...]
"""Names a source. It is the same on every rank and in one process."""


class Block(NamedTuple):
    """Where the job turned gradients off. It ends the key of a source that is drawn from in there."""

    file: str
    line: int


@dataclass
class Source:
    draws: list[bytes] = field(default_factory=list)
    """The first ones, packed."""
    counts: dict[int, int] = field(default_factory=dict)
    """How many there were in each round."""
    is_constant: bool = False
    """Each draw holds one value throughout, as a tensor of ones does."""
    others: set[int] = field(default_factory=set)
    """The turns, from 0, at which the line made something else than a batch."""


def is_loader(key: Key) -> bool:
    return bool(key[0] == "loader")


def is_in_a_block(key: Key) -> bool:
    return isinstance(key[-1], Block)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would pickle the whole dataset that a sample is a view of."""
        if type(value) is torch.Tensor and tensors.readable(value) is not None:
            data = bytes(tensors.memory_of(value))
            return _tensor, (data, value.dtype, tuple(value.shape), str(value.device))
        return NotImplemented


def _tensor(data: bytes, dtype: Any, shape: tuple[int, ...], device: str) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor if device == "cpu" else tensor.to(device.partition(":")[0])


def pack(value: Any) -> bytes | None:
    """None if it cannot be pickled."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:
        raise_if_the_jobs(error)
        return None
    return file.getvalue()


def join(parts: list[Any]) -> Any:
    """One batch of several. Raises if they do not fit together, as when each is padded to a length of its own."""
    first = parts[0]
    if isinstance(first, torch.Tensor) and first.ndim:
        return torch.cat(parts)
    if type(first).__name__ == "ndarray":
        return __import__("numpy").concatenate(parts)
    if hasattr(first, "keys"):
        return type(first)({name: join([part[name] for part in parts]) for name in first})
    if isinstance(first, tuple | list) and all(hasattr(each, "shape") or hasattr(each, "keys") for each in first):
        columns = [join(list(column)) for column in zip(*parts, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    if isinstance(first, list):
        return [each for part in parts for each in part]
    raise TypeError(f"batches of type {type(first).__name__} cannot be joined")

"""Digests of samples and of datasets. Nothing here calls the job's code."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

import torch

from distlab.probe.training import tensors
from distlab.protocol.training import SAMPLE_WIDTH, WIDTH

NO_LABEL = "0" * WIDTH
_SCALARS = (int, float, bool, complex, type(None), range, torch.dtype, torch.device)
_DEEPEST, _MOST_LEAVES, _MOST_IN_AN_OBJECT = 8, 1000, 64
_ITEMS_OF_A_LIST, _MOST_ATTRIBUTES = 16, 3000


def digest(*parts: Any) -> str:
    whole = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        whole.update(part)
    return whole.hexdigest()[:SAMPLE_WIDTH]


def describe(sample: Any) -> tuple[str, str, int]:
    """Its digest, that of its smallest part, and the elements of its largest."""
    leaves = list(islice(_leaves(sample, _DEEPEST, set()), _MOST_LEAVES))
    label = min(reversed(leaves), key=lambda leaf: leaf[1])[0] if len(leaves) > 1 else None
    return (
        digest(*(data for data, _ in leaves)),
        NO_LABEL if label is None else tensors.digest(label),
        max((elements for _, elements in leaves), default=0),
    )


def taken_apart(batch: Any, count: int) -> list[Any] | None:
    """The samples of a batch that a dataset has made itself, if each of its columns has that many rows."""
    columns = list(batch.values()) if type(batch) is dict else batch if type(batch) in (list, tuple) else [batch]
    return list(zip(*columns, strict=True)) if set(map(_row_count, columns)) == {count} else None


def _row_count(column: Any) -> int | None:
    numpy = sys.modules.get("numpy")
    is_tensor = type(column) is torch.Tensor and tensors.readable(column) is not None
    if is_tensor or (numpy and type(column) is numpy.ndarray):
        return len(column) if column.ndim else None
    return len(column) if type(column) is list else None


def _leaves(value: Any, depth: int, seen: set[int], is_in_an_object: bool = False) -> Iterator[tuple[Any, int]]:
    """The bytes and the number of elements of each. What cannot be read is equal to nothing else."""
    if value is None or id(value) in seen or isinstance(value, torch.utils.data.Dataset):
        return
    if (leaf := _leaf(value)) is not None:
        yield leaf
    elif depth and not isinstance(value, torch.Tensor) and (parts := tensors.parts_of_container(value)) is not None:
        seen.add(id(value))
        is_an_object = not isinstance(value, dict | list | tuple)
        # An object may refer to what all samples share, such as a vocabulary or the corpus.
        if is_in_an_object and not is_an_object and len(value) > _MOST_IN_AN_OBJECT:
            parts, depth = islice(parts, _ITEMS_OF_A_LIST), 1
        for part in parts:
            if depth > 1 or _leaf(part):
                yield from _leaves(part, depth - 1, seen, is_in_an_object or is_an_object)
    else:
        yield os.urandom(8), 2


def _leaf(value: Any) -> tuple[Any, int] | None:
    if isinstance(value, torch.Tensor):
        tensor = tensors.readable(value)
        return None if tensor is None else (tensors.memory_of(tensor), tensor.numel())
    if type(value) in _SCALARS:
        return repr(value).encode(), 1
    if isinstance(value, str | PurePath):
        return (text := str(value)).encode(errors="replace"), len(text)
    if isinstance(value, bytes | bytearray):
        return value, len(value)
    if type(value) in (list, tuple) and len(value) > 4 and set(map(type, value)) <= {int, float}:
        # Later versions write the same list in several ways.
        return marshal.dumps(value, 2), len(value)
    numpy, images = sys.modules.get("numpy"), sys.modules.get("PIL.Image")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return numpy.asarray(value).tobytes(), value.size
    # An image that is not decoded yet is left so.
    if images and isinstance(value, images.Image) and not tensors.attributes_of(value).get("tile"):
        return (pixels := value.tobytes()), len(pixels)
    return None


def fingerprint(dataset: Any) -> str:
    """Equal on ranks that have built the same dataset, as far as a spread of its attributes shows."""
    return digest(*islice(_features(dataset, 5), _MOST_ATTRIBUTES))


def holds_samples(dataset: Any, count: int, depth: int = 4) -> bool:
    """Whether it has that many rows, records or paths. One that has not may make its samples up."""
    numpy = sys.modules.get("numpy")
    if isinstance(dataset, torch.Tensor) or (numpy and isinstance(dataset, numpy.ndarray)):
        return bool(dataset.ndim > 1 and dataset.shape[0] == count)
    if type(dataset) in (list, tuple) and len(dataset) == count > 0 and type(dataset[0]) not in _SCALARS:
        return True
    if tables := _arrow_tables(dataset):
        is_only_ids = all(map(sys.modules["pyarrow"].types.is_integer, tables[0].schema.types))
        return tables[-1].num_rows == count and not is_only_ids
    parts = islice(tensors.parts_of_container(dataset) or (), _ITEMS_OF_A_LIST) if depth else ()
    return any(holds_samples(part, count, depth - 1) for part in parts)


def _arrow_tables(value: Any) -> list[Any]:
    """The rows of a Hugging Face dataset and, if it keeps only some, their numbers.

    Its other attributes say how it was made, and differ between ranks if a transform so much as refers to the rank.
    """
    if not isinstance(value, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())):
        return []
    holders = (tensors.attributes_of(value).get(name) for name in ("_data", "_indices"))
    return [table for each in holders if (table := tensors.attributes_of(each).get("table")) is not None]


def _features(value: Any, depth: int) -> Iterator[Any]:
    numpy = sys.modules.get("numpy")
    yield type(value).__name__.encode()
    if isinstance(value, torch.Tensor):
        if (tensor := tensors.readable(value)) is not None:
            rows = tensor[:: max(1, len(tensor) // _ITEMS_OF_A_LIST)] if tensor.ndim else tensor
            yield repr(tensor.shape).encode() + tensors.glance(rows)
    elif numpy and isinstance(value, numpy.ndarray):
        spread = numpy.asarray(value).flat[:: 2 * value.size // 256 | 1]
        yield repr(value.shape).encode() + (b"" if value.dtype.hasobject else spread.tobytes())
    elif type(value) in _SCALARS or isinstance(value, str | bytes | PurePath):
        yield repr(value[:1000] if isinstance(value, str | bytes) else value).encode(errors="replace")
    elif tables := _arrow_tables(value):
        for table in tables:
            yield repr(table.shape).encode()
            for row in range(0, table.num_rows, max(1, table.num_rows // _ITEMS_OF_A_LIST)):
                yield digest(*_features(table.slice(row, 1).to_pylist()[0], 3)).encode()
    elif depth and type(value) in (list, tuple):
        yield str(len(value)).encode()
        for item in value[:: max(1, len(value) // _ITEMS_OF_A_LIST)]:
            yield from _features(item, depth - 1)
    elif depth:
        for part in islice(tensors.parts_of_container(value) or (), 4 * _ITEMS_OF_A_LIST):
            yield from _features(part, depth - 1)

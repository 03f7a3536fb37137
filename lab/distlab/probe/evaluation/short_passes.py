"""Ends training passes early. With the weights fixed, their other batches change nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch.utils.data import dataloader

from distlab.probe.training.hooking import unnoticed


def install(sizes: Sequence[int], batches: int) -> None:
    """Cuts the loaders of datasets of these sizes. Their length says so too, since trainers plan by it."""
    loaders, iterators = dataloader.DataLoader, dataloader._BaseDataLoaderIter
    length, draw = loaders.__len__, iterators.__next__

    def is_cut(dataset: Any) -> bool:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(dataset) in sizes
        return False

    def __len__(loader: Any) -> int:
        return int(min(length(loader), batches) if is_cut(loader.dataset) else length(loader))

    def __next__(iterator: Any) -> Any:
        if iterator._num_yielded >= batches and is_cut(iterator._dataset):
            raise StopIteration
        return draw(iterator)

    loaders.__len__ = functools.update_wrapper(unnoticed(__len__), length)
    iterators.__next__ = functools.update_wrapper(unnoticed(__next__), draw)

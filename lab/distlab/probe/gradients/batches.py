"""Loaders as sources. Samples are taken before they are collated, so one process pads the whole batch by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from distlab.probe.gradients import no_grad_blocks, operations
from distlab.probe.gradients.draws import Block, Key, join, pack
from distlab.probe.gradients.keeping import Keeper
from distlab.probe.gradients.serving import Server
from distlab.probe.patching import after_call
from distlab.probe.training import calls
from distlab.probe.training.hooking import Attached

_datasets: dict[Block | None, list[Any]] = {}
"""In the order in which the job first drew from them, which names them on every rank."""
_unused = Attached[bool]()
"""The iterators that have not been drawn from since they began."""


class _Fetched:
    """A batch with its samples, on its way from a worker."""

    def __init__(self, batch: Any, samples: bytes | None) -> None:
        self.batch, self.samples = batch, samples


class _Collate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.samples: bytes | None = None

    def __call__(self, fetched: Any) -> Any:
        self.samples = pack(fetched)
        return self.collate(fetched)


def install(dealer: Keeper | Server) -> None:
    base = dataloader._BaseDataLoaderIter
    for name in ("__init__", "_reset"):
        after_call(base, name, _on_beginning)
    after_call(fetch._BaseDatasetFetcher, "__init__", _on_fetcher)
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        _send_samples_along(fetcher)
    original = base.__next__

    @functools.wraps(original)
    def __next__(iterator: Any) -> Any:
        with operations.unwatched():
            fetched = original(iterator)
            if not isinstance(fetched, _Fetched):
                return fetched
            if not (block := no_grad_blocks.current()) and not torch.is_grad_enabled():
                return fetched.batch
            key = _key_of(iterator._dataset, block)
            if _unused.get(iterator) and not calls.State.backwards:
                dealer.start_again(key)  # What it drew before was a look at the data.
            _unused[iterator] = False
            return dealer.batch(key, fetched.batch, fetched.samples, functools.partial(_collate, iterator))

    base.__next__ = __next__


def _on_beginning(_: object, iterator: Any, /, *args: object, **kwargs: object) -> None:
    _unused[iterator] = True


def _on_fetcher(_: object, fetcher: Any, /, *args: object, **kwargs: object) -> None:
    fetcher.collate_fn = _Collate(fetcher.collate_fn)
    if get_worker_info() is not None:
        operations.stop_watching()


def _send_samples_along(fetcher: Any) -> None:
    original = fetcher.fetch

    @functools.wraps(original)
    def fetch(self: Any, *args: Any, **kwargs: Any) -> _Fetched:
        return _Fetched(original(self, *args, **kwargs), getattr(self.collate_fn, "samples", None))

    fetcher.fetch = fetch


def _key_of(dataset: Any, block: Block | None) -> Key:
    known = _datasets.setdefault(block, [])
    if not any(each is dataset for each in known):
        known.append(dataset)
    return "loader", next(place for place, each in enumerate(known) if each is dataset), block


def _collate(iterator: Any, parts: list[Any]) -> Any:
    are_samples = iterator._auto_collation and isinstance(parts[0], list)
    return iterator._collate_fn([sample for part in parts for sample in part] if are_samples else join(parts))

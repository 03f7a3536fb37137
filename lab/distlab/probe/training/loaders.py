"""Records the samples that each `DataLoader` hands to the job.

A sample is digested where it is fetched, before it is collated, since padding and masks depend on the rest of its
batch. A worker's digests travel with the batch's number, and unpickling gives that number back as torch expects it.
"""

from __future__ import annotations

import functools
import os
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch, worker

from distlab.probe.patching import hide_frame, unnoticed
from distlab.probe.training import journal, samplers, samples
from distlab.probe.training.hooking import Attached, Function, around, shielded
from distlab.protocol.training import Batch, PassBegan, PassEnded


@dataclass
class _Iteration:
    facts: PassBegan
    number: int | None = None


_iterations = Attached[_Iteration]()
_numbers = count()
_arrived: dict[int, dict[int, Batch]] = {}
"""What workers have fetched and the job has not had yet, by process id and the batch's number."""


class _Hooks:
    describe: Function
    last: Batch | None = None
    """What this process fetched last."""


def install() -> None:
    samplers.install()
    _Hooks.describe = shielded(_describe)
    base = dataloader._BaseDataLoaderIter
    for name in ("__init__", "_reset"):
        around(base, name, lambda args, kwargs: (args[0], kwargs.get("loader") or args[1]), _on_iterating)
    around(base, "__next__", lambda args, _: _iterations.get(args[0]) and args[0], _after_next)
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        around(fetcher, "fetch", _before_fetch)
    _watch_workers()
    journal.after_leaving.append(_begin_passes_anew)


class _Collate:
    """Stands in for one fetcher's `collate_fn`."""

    def __init__(self, fetcher: Any) -> None:
        self.collate, self.dataset, self.is_of_many = fetcher.collate_fn, fetcher.dataset, fetcher.auto_collation
        self.index: Any = None
        self.last: Batch | None = None

    @unnoticed
    def __call__(self, fetched: Any) -> Any:
        self.last = _Hooks.last = _Hooks.describe(self, fetched)
        try:
            return self.collate(fetched)
        except BaseException as error:
            hide_frame(error)
            raise


def _before_fetch(args: tuple[Any, ...], _: object) -> None:
    fetcher = args[0]
    if not isinstance(fetcher.collate_fn, _Collate):
        fetcher.collate_fn = _Collate(fetcher)
    fetcher.collate_fn.index = args[1] if isinstance(fetcher, fetch._MapDatasetFetcher) and args[1:] else None


def _describe(collate: _Collate, fetched: Any) -> Batch | None:
    asked = collate.index if collate.is_of_many else [collate.index]
    rows, indices = fetched if collate.is_of_many else [fetched], samplers.base_indices(collate.dataset, asked)
    if collate.is_of_many and not (isinstance(fetched, list | tuple) and len(indices) in (0, len(fetched))):
        # Its `__getitems__` has made the batch itself, or has left bad samples out.
        rows = samples.taken_apart(fetched, len(indices)) or (fetched if isinstance(fetched, list | tuple) else None)
    elif not collate.is_of_many and type(collate.index) is list:
        # With no batch size and a `BatchSampler` for a sampler, the dataset is asked for a whole batch.
        many = samplers.base_indices(collate.dataset, collate.index)
        rows, indices = (apart, many) if (apart := samples.taken_apart(fetched, len(many))) else (rows, indices)
    if rows is None:
        return None  # The model's inputs tell of it.
    described = [samples.describe(each) for each in rows]
    info = get_worker_info()
    return Batch(
        of_pass=0,
        samples="".join(each[0] for each in described),
        labels="".join(each[1] for each in described),
        indices=indices if len(indices) == len(described) else [],
        elements=sum(each[2] for each in described),
        worker=info.id if info else None,
    )


def _watch_workers() -> None:
    original = worker._worker_loop

    @functools.wraps(original)
    def _worker_loop(kind: Any, dataset: Any, indices: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        _Hooks.last = None
        return original(kind, dataset, indices, _Results(results), *args, **kwargs)

    if original.__code__.co_varnames[3] == "data_queue":
        worker._worker_loop = _worker_loop


class _Results:
    """Stands in for the queue on which a worker returns its batches."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, result: tuple[Any, Any]) -> None:
        batch, _Hooks.last = _Hooks.last, None
        number, data = result
        self._queue.put((_Numbered(number, batch), data) if batch and type(number) is int else result)


@dataclass
class _Numbered:
    number: int
    batch: Batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (os.getpid(), self.number, self.batch.fields())


def _arrive(pid: int, number: int, fields: dict[str, Any]) -> int:
    _arrived.setdefault(pid, {})[number] = Batch(**fields)
    return number


def _on_iterating(given: tuple[Any, Any], _: object, error: BaseException | None) -> None:
    iterator, loader = given
    if error is None and get_worker_info() is None:
        _iterations[iterator] = _Iteration(samplers.describe(loader))
        pids = [each.pid for each in getattr(iterator, "_workers", ())]
        _forget_workers(pids)
        if pids:
            weakref.finalize(iterator, _forget_workers, pids).atexit = False


def _forget_workers(pids: list[int]) -> None:
    for pid in pids:
        _arrived.pop(pid, None)


def _begin_passes_anew() -> None:
    for _, iteration in _iterations.items():
        iteration.number = None


def _batch_of(iterator: Any) -> Batch | None:
    if fetcher := getattr(iterator, "_dataset_fetcher", None):
        return getattr(fetcher.collate_fn, "last", None)
    tables = [_arrived.get(each.pid, {}) for each in getattr(iterator, "_workers", ())]
    if not any(tables):
        return None
    is_in_order = getattr(iterator, "_in_order", True)
    number = iterator._rcvd_idx - 1 if is_in_order else min(each for table in tables for each in list(table))
    return next((table.pop(number) for table in tables if number in table), None)


def _after_next(iterator: Any, _: object, error: BaseException | None) -> None:
    iteration = _iterations.get(iterator)
    assert iteration is not None
    if isinstance(error, StopIteration) and iteration.number is not None:
        journal.write(PassEnded(number=iteration.number))
    elif error is None and (batch := _batch_of(iterator)):
        if iteration.number is None:
            iteration.number = iteration.facts.number = next(_numbers)
            journal.write(iteration.facts)
        batch.of_pass = iteration.number
        journal.write(batch)

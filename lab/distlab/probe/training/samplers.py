"""What a loader's sampler and dataset say of themselves, read from their attributes."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch.utils import data

from distlab.probe.training import journal, samples
from distlab.probe.training.hooking import Attached, around
from distlab.probe.training.tensors import attributes_of
from distlab.protocol.codes import Drawing
from distlab.protocol.training import PassBegan

_HAND_OUT_ONCE = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.DistributedSampler)
_SHUFFLE = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)

_made_at = Attached[int]()
_fingerprints = Attached[tuple[str, str]]()
"""At the first pass over a dataset, and at the last."""
_subsets = Attached[tuple[int, frozenset[int]]]()
"""For each `Subset` that was read: the id of the dataset behind it, and its indices there."""


def install() -> None:
    for kind in (data.DataLoader, data.DistributedSampler, data.Subset):
        around(kind, "__init__", lambda args, _: _made_at.__setitem__(args[0], journal.site()))


def _is_subset(dataset: Any) -> bool:
    return isinstance(dataset, data.Subset) and type(dataset).__getitem__ is data.Subset.__getitem__


def _as_integers(indices: Any) -> list[int] | None:
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(values, list | tuple | range):
        return None
    values = [each if type(each) is int or not hasattr(each, "tolist") else each.tolist() for each in values]
    return values if all(type(each) is int and abs(each) < 1 << 63 for each in values) else None


def base_indices(dataset: Any, indices: Any) -> list[int]:
    """The places of some samples in the dataset behind any `Subset`s. Empty if its keys are no numbers."""
    found = _as_integers(indices)
    while found is not None and _is_subset(dataset):
        found, dataset = _as_integers([dataset.indices[at] for at in found]), dataset.dataset
    return found or []


def _base(dataset: Any) -> Any:
    while _is_subset(dataset):
        dataset = dataset.dataset
    return dataset


def _is_held_out(dataset: Any) -> bool:
    if not _is_subset(dataset):
        return False
    if (known := _subsets.get(dataset)) is None:
        known = _subsets[dataset] = id(_base(dataset)), frozenset(base_indices(dataset, range(len(dataset.indices))))
    base, own = known
    others = [indices for other, (behind, indices) in _subsets.items() if behind == base and other is not dataset]
    return bool(own and others) and all(map(own.isdisjoint, others))


def _chain(sampler: Any, depth: int = 6) -> Iterator[Any]:
    """A sampler and those that it wraps, as Accelerate's and Lightning's do."""
    yield sampler
    own = attributes_of(sampler)
    for name, inner in [*own.items(), *attributes_of(own.get("dataset")).items()] if depth else ():
        if name.strip("_") in ("sampler", "batch_sampler", "base_sampler") and inner is not None:
            yield from _chain(inner, depth - 1)
            return


def _attribute(chain: list[Any], kind: type, *names: str) -> Any:
    values = (value for each in chain for name, value in attributes_of(each).items() if name.strip("_") in names)
    return next((value for value in values if type(value) is kind), None)


def _drawing(chain: list[Any]) -> Drawing:
    for each in chain:
        is_a_share = isinstance(each, data.RandomSampler) and attributes_of(each).get("_num_samples") is not None
        if is_a_share or isinstance(each, data.WeightedRandomSampler) or _attribute([each], bool, "replacement"):
            return "independent"
    return "once" if all(type(each) in (*_HAND_OUT_ONCE, data.BatchSampler) for each in chain) else "unknown"


def _code_of(kind: type, method: str) -> CodeType | None:
    return getattr(getattr(kind, method, None), "__code__", None)


@functools.cache
def _uses_its_index(code: CodeType | None) -> bool:
    if code is None or code.co_argcount < 2:
        return True
    index = code.co_varnames[1]
    # An instruction can name two variables.
    uses = (
        each
        for each in dis.get_instructions(code)
        if index in (each.argval if type(each.argval) is tuple else [each.argval])
    )
    first = next((each.opname for each in uses if each.opname != "MAKE_CELL"), "")
    return first.startswith("LOAD")


def _shuffles(chain: list[Any]) -> bool:
    for each in chain:
        # A subclass has `shuffle` whether or not its own order has any use for it.
        code = _code_of(type(each), "__iter__") if isinstance(each, data.DistributedSampler) else None
        if code and not re.search("shuffle|rand|seed|epoch|__iter__", " ".join(code.co_names), re.IGNORECASE):
            return False
    if (said := _attribute(chain, bool, "shuffle")) is not None:
        return bool(said)
    is_seeded = _attribute(chain, int, "seed", "epoch") is not None or _attribute(chain, torch.Generator, "generator")
    return bool(is_seeded) or any(isinstance(each, _SHUFFLE) for each in chain)


def _size(dataset: Any) -> int | None:
    """torch's samplers call this too, so a job cannot mind."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def describe(loader: Any) -> PassBegan:
    dataset = loader.dataset
    record = PassBegan(
        number=0, loader_site=_made_at.get(loader), is_iterable=isinstance(dataset, data.IterableDataset)
    )
    if record.is_iterable:
        return record
    chain = list(_chain(loader.sampler if loader.batch_sampler is None else loader.batch_sampler))
    sampler = next((each for each in chain if type(each) is not data.BatchSampler), chain[-1])
    record.sampler, record.sampler_site = type(sampler).__name__, _made_at.get(sampler)
    record.drawing, record.shuffles = _drawing(chain), _shuffles(chain)
    record.repeats = any(
        ("repeat" in name or "repetition" in name) and type(value) is int and value > 1
        for each in chain
        for name, value in attributes_of(each).items()
    )
    record.told_rank = _attribute(chain, int, "rank", "process_index")
    record.told_world = _attribute(chain, int, "num_replicas", "num_processes", "world_size")
    base, record.split_site = _base(dataset), _made_at.get(dataset)
    now, (first, before) = samples.fingerprint(base), _fingerprints.get(base) or (None, None)
    record.fingerprint, record.is_as_before = first or now, now == before
    _fingerprints[base] = (record.fingerprint, now)
    record.looks_samples_up = _uses_its_index(_code_of(type(base), "__getitem__")) and samples.holds_samples(
        base, _size(base) or -1
    )
    record.size, record.is_held_out = _size(dataset), _is_held_out(dataset)
    return record

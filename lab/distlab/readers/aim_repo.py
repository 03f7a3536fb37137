"""The `aim` source: a metric's sequences in the runs that this run wrote."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aim import Repo, Run
from aim.sdk.index_manager import RepoIndexManager

from distlab.readers.base import File, Query, Sample, Unreadable, missing_key, sample
from distlab.readers.records import passes

_repos: dict[Path, Any] = {}


def read(files: list[File], query: Query) -> Iterator[Sample]:
    name = str(Path(files[0].name).parents[3])
    runs = {_locate(file) for file in files}
    resumed = {_locate(file)[1] for file in files if file.had_old_copy}
    metrics = [metric for run in _open(runs) for metric in run.metrics()]
    named = [metric for metric in metrics if metric.name == query.key]
    if not named:
        raise missing_key(name, query.key or "", (metric.name for metric in metrics), "metric")
    exact = [metric for metric in named if metric.context.to_dict() == query.context]
    chosen = exact or [metric for metric in named if passes((metric.context.to_dict(),), query.context)]
    if not chosen:
        contexts = ", ".join(sorted({_spell(metric) for metric in named}))
        wanted = json.dumps(query.context)
        raise Unreadable("missing", f"{name} has no {query.key!r} in the context {wanted}, only in {contexts}")
    for metric in chosen:
        since = query.run_began if metric.run.hash in resumed else None
        steps, (values, _, times) = metric.data.items_list()
        # Aim stores a sequence in the order of its steps' hashes.
        for step, value, time in sorted(zip(steps, values, times, strict=True), key=lambda each: each[0]):
            if value is not None and (since is None or time >= since):
                yield sample(float(value), step, f"run {metric.run.hash} {_spell(metric)}")


def _locate(file: File) -> tuple[Path, str]:
    """The repository and the run's hash, from ROOT/.aim/seqs/chunks/HASH/FILE."""
    path = Path(file.path)
    return path.parents[4], path.parent.name


def _open(runs: set[tuple[Path, str]]) -> list[Any]:
    # A run reads as empty until it is indexed. The disk is a copy, so the index may change.
    for root, run_hash in runs:
        if root not in _repos:
            _repos[root] = Repo(str(root))
        RepoIndexManager.get_index_manager(_repos[root]).index(run_hash)
    opened = [Run(run_hash, repo=_repos[root], read_only=True) for root, run_hash in runs]
    return sorted(opened, key=lambda run: run.creation_time)


def _spell(metric: Any) -> str:
    return json.dumps(metric.context.to_dict(), sort_keys=True, default=str)

"""Notes on what a job runs on: releases that the lab does not know, and checkpoints that land on another's GPU."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.history import History
from distlab.history.result import Note
from distlab.history.roster import Actor
from distlab.protocol.events import LoadedUnmapped, SavedFromGpu, UnknownVersion


def version_notes(history: History) -> list[Note]:
    messages = (
        f"the job uses {each.library} {each.version}, and the lab knows {each.known}. It relies on private parts of "
        f"{each.library}; a check whose probe cannot attach is unknown"
        for each in history.of(UnknownVersion)
    )
    return [Note(kind="unknown-version", message=message) for message in dict.fromkeys(messages)]


def map_location_notes(history: History, job: str) -> list[Note]:
    saved = {each.fingerprint: each.gpu for each in history.of(SavedFromGpu)}
    loaders: dict[tuple[str | None, int], list[Actor]] = defaultdict(list)
    for load in history.of(LoadedUnmapped):
        gpu = saved.get(load.fingerprint) if load.stored_gpu is None else load.stored_gpu
        if gpu not in (None, load.own_gpu) and (actor := history.actor(load)).job == job:
            loaders[history.source(load.stack), gpu or 0].append(actor)
    notes = []
    for (source, gpu), actors in loaders.items():
        ranks = ranks_of(actors)
        message = (
            f"{name_ranks(ranks) if ranks else actors[0]} loaded a checkpoint of GPU {gpu} with no map_location"
            f"{at(source)}. On real GPUs it lands on GPU {gpu}, which is another rank's and may run out of memory; "
            'pass map_location="cpu"'
        )
        notes.append(Note(kind="map-location", message=message, job=job, ranks=ranks))
    return notes

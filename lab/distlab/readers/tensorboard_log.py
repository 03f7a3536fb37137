"""The `tensorboard` source: the scalars of one tag, from event files."""

from __future__ import annotations

import os
from collections.abc import Iterator

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

from distlab.readers.base import File, Query, Sample, Unreadable, describe_all, missing_key, sample

_FRAME_BYTES = 16


def read(files: list[File], query: Query) -> Iterator[Sample]:
    tags: dict[str, None] = {}
    found, cut = False, None
    for file in files:
        position = 0
        for record in RawEventFileLoader(file.path).Load():
            position += len(record) + _FRAME_BYTES
            if position <= file.start:
                continue
            event = Event.FromString(record)
            for value in event.summary.value:
                tags[value.tag] = None
                # Loggers flatten nested keys with slashes.
                if query.key in (value.tag, value.tag.replace("/", ".")):
                    found = True
                    yield sample(_scalar(value, file), event.step, file.name)
        # The loader stops without a word at a damaged record.
        if position < (size := os.path.getsize(file.path)):
            cut = Unreadable("cut-short", f"{file.name} is cut short or damaged at byte {position} of {size}")
    if cut:
        raise cut
    if not found:
        raise missing_key(describe_all(files), query.key or "", tags, "tag")


def _scalar(value: Event, file: File) -> float:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    array = make_ndarray(value.tensor) if value.HasField("tensor") else None
    if array is None or array.size != 1 or array.dtype.kind not in "fiub":
        raise Unreadable("unreadable", f"{value.tag} in {file.name} is not a scalar")
    return float(array.item())

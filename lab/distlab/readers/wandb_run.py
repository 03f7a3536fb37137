"""The `wandb` source: the history of offline runs.

wandb reads its own log only in its Go service, so the framing (LevelDB's) is undone here, and
the records go to wandb's message classes.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

from distlab.readers.base import File, Query, Sample, Unreadable, describe_all, missing_key
from distlab.readers.records import all_keys, has_key, samples_in

_MAGIC = b":W&B"
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def read(files: list[File], query: Query) -> Iterator[Sample]:
    key = query.key or ""
    keys: list[str] = []
    found, cut = False, None
    for file in files:
        rows, summary = [], {}
        try:
            for record in map(Record.FromString, _records(file)):
                if record.HasField("history"):
                    rows.append({"_step": record.history.step.num, **_unpack(record.history.item)})
                elif record.HasField("summary"):
                    summary.update(_unpack(record.summary.update))
        except Unreadable as problem:
            cut = problem
        document = rows if has_key(rows, key) else summary
        if has_key(document, key):
            found = True
            yield from samples_in(document, query, file.name, default_step="_step")
        keys += (each for each in all_keys([*rows, summary]) if not each.startswith("_"))
    if cut:
        raise cut
    if not found:
        raise missing_key(describe_all(files), key, keys)


def _unpack(items: Iterable[Any]) -> dict[str, Any]:
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def _records(file: File) -> Iterator[bytes]:
    data = Path(file.path).read_bytes()
    if not data:
        raise Unreadable("empty", f"{file.name} is empty; a run is written out by wandb.finish()")
    if not data.startswith(_MAGIC[: len(data)]):
        raise Unreadable("unreadable", f"{file.name} is not a wandb log")
    position, pending = _FILE_HEADER_BYTES, b""
    while position < len(data):
        room = _BLOCK_BYTES - position % _BLOCK_BYTES
        if room < _CHUNK.size:
            position += room
            continue
        start = position + _CHUNK.size
        if start > len(data):
            break
        checksum, size, kind = _CHUNK.unpack_from(data, position)
        chunk = data[start : start + size]
        if len(chunk) < size or zlib.crc32(bytes([kind]) + chunk) != checksum:
            break
        position, pending = start + size, pending + chunk
        if kind in (_WHOLE, _LAST):
            if position > file.start:
                yield pending
            pending = b""
    if pending or position != len(data):
        where = f"byte {min(position, len(data))} of {len(data)}"
        raise Unreadable("cut-short", f"{file.name} is cut short or damaged at {where}")

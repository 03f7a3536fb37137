"""Bulk data that one run hands to another, such as a user's samples. It lives only as long as the run's history."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from distlab.history.history import History
from distlab.protocol.reports import BulkData

_held: WeakKeyDictionary[History, dict[tuple[str, str], bytearray]] = WeakKeyDictionary()


def hold(history: History, piece: BulkData) -> None:
    _held.setdefault(history, {}).setdefault((piece.process, piece.name), bytearray()).extend(piece.payload)


def held(history: History, process: str, name: str) -> bytes:
    """Empty for a run that was read from its folder."""
    return bytes(_held.get(history, {}).get((process, name), b""))

"""Events as the lines of `history.jsonl`."""

from __future__ import annotations

from typing import Any

from distlab.history.first_release import add_codes
from distlab.protocol.events import Event, ProcessEvent
from distlab.protocol.message import BadMessage
from distlab.scenario.model.registry import installed_checks


def to_record(event: Event) -> dict[str, Any]:
    return {"event": event.TAG, **event.fields()}


def from_record(record: dict[str, Any]) -> Event | None:
    """The event that a stored line holds, or None if it is of a later release or of a check that is not installed."""
    kind = installed_checks().events.get(record["event"])
    if kind is None:
        return None
    if issubclass(kind, ProcessEvent) and "process" not in record:
        raise BadMessage(f"{kind.TAG} lacks its process")
    event = kind(**{name: record[name] for name in kind.FIELDS if name in record})
    if "code" not in record:
        add_codes(event)
    return event

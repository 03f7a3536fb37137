"""What a file reader is given, and what it hands back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Sample = dict[str, Any]
"""One value, with its `step`, `group` (a file, run or trial) and printed `precision` if it has them.
Among its values a reader may yield what `blanks_among` does."""

MAX_SAMPLES = 200_000
TOO_MANY = f"holds more than {MAX_SAMPLES:,} values, which is more than the lab compares; narrow the source"


class Unreadable(Exception):
    """Why a source cannot be read to its end. The detail continues a sentence about the file."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        """"missing", "empty", "cut-short", "unreadable", or "unknown" if the job is not to blame."""
        self.detail = detail


@dataclass(frozen=True)
class File:
    path: str
    name: str
    """The path as the user would write it."""
    start: int = 0
    """The bytes before this offset are from an earlier run."""
    had_old_copy: bool = False


@dataclass(frozen=True)
class Query:
    key: str | None = None
    step: str | None = None
    where: dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    run_began: float | None = None
    """Seconds since the epoch."""


def sample(value: float, step: float | None = None, group: str | None = None) -> Sample:
    if step is not None and float(step).is_integer():
        step = int(step)
    fields = {"value": value, "step": step, "group": group}
    return {name: field for name, field in fields.items() if field is not None}


def missing_key(subject: str, key: str, keys: Iterable[str], noun: str = "key") -> Unreadable:
    import difflib

    known = list(dict.fromkeys(keys))
    if not known:
        return Unreadable("empty", f"{subject} holds no metrics")
    alike = [each for each in known if key.lower() in each.lower()][:3]
    nearest = list(dict.fromkeys(difflib.get_close_matches(key, known, 5, 0.5) + alike))
    listed = f"the nearest: {', '.join(nearest)}" if nearest else f"it has {', '.join(known[:8])}"
    return Unreadable("missing", f"{subject} has no {noun} {key!r} ({listed})")


def describe_all(files: list[File]) -> str:
    return files[0].name + (f" (with {len(files) - 1} more)" if len(files) > 1 else "")

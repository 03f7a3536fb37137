"""What is wrong with a scenario, and where the user wrote it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

Keys = tuple[str | int, ...]
"""The way from the top of a document to one value."""


class Problem(ValueError):
    """A bad value at `keys`. Raised in a model's validator, the keys count from that model."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.message = message
        self.keys: Keys = keys


class Origins:
    """The file and line, or the option, that gave each value of a document."""

    def __init__(self, whole: str = "") -> None:
        self._places: dict[Keys, str] = {(): whole}

    def note(self, keys: Keys, place: str) -> None:
        self._places[keys] = place

    def replace(self, keys: Keys, place: str) -> None:
        self._places = {known: at for known, at in self._places.items() if known[: len(keys)] != keys}
        self._places[keys] = place

    def place_of(self, keys: Keys) -> str:
        while keys not in self._places:
            keys = keys[:-1]
        return self._places[keys]

    def explain(self, problem: Problem) -> str:
        parts = (self.place_of(problem.keys), dotted(problem.keys), problem.message)
        return ": ".join(part for part in parts if part)


def dotted(keys: Keys) -> str:
    return ".".join(str(key) if str(key).isprintable() else repr(key) for key in keys)


def brief(value: object) -> str:
    """A user's value, short and harmless enough for a message."""
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:67]}..."


def nearest(name: object, known: Iterable[str]) -> str | None:
    by_spelling = {choice.lower().replace("_", "-"): choice for choice in known}
    close = difflib.get_close_matches(str(name)[:100].lower().replace("_", "-"), by_spelling, n=1)
    return by_spelling[close[0]] if close else None


def unknown(what: str, name: object, known: Collection[str]) -> str:
    """Says that there is no such name, and offers the nearest one or else the choices."""
    if close := nearest(name, known):
        return f"unknown {what} {brief(name)}; did you mean {close!r}?"
    choices = list(known)
    if len(choices) > 24:
        choices = [*choices[:20], "...", choices[-1]]
    return f"unknown {what} {brief(name)}; " + (f"choose from {', '.join(choices)}" if choices else "there is none")

"""Keeps the values of the caller's variables, and of Secrets, out of everything that a run stores or shows.

The lab itself works with what really happened: a value is masked only on its way out.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from distlab.base.caller import Caller
from distlab.base.paths import matches
from distlab.protocol.events import KINDS, Event, FileChanged, FileKept, RunStarted
from distlab.scenario.loading.manifests.secrets import secret_values
from distlab.scenario.model.document import document_of
from distlab.scenario.model.scenario import Scenario

SomeEvent = TypeVar("SomeEvent", bound=Event)

# Shorter values are switches and counts. Masking every "1" would ruin the logs and protect nothing.
_SHORTEST_SECRET = 6
# Messages cut long text short, and may cut through a secret.
_SHORTEST_BEGINNING = 10
_OWN_ADDRESSES = ("127.0.0.1", "0.0.0.0", "localhost")
# These hold the lab's own codes and names, or a library's, whatever a variable's value happens to be.
_NOT_FREE_TEXT = """
    process parent job node nodes disk role how outcome kind check code cause evidence probe probes protocol error
    holder probed_by signalled_by status run source type call operation backend processes stored file way channel
"""
_EVENT_CODES = frozenset(_NOT_FREE_TEXT.split())
_RESULT_CODES = frozenset(("verdict", "runtime", "gpus", "name", "kind", "job", "nodes", "reason_codes", "expected"))


class Secrets:
    def __init__(self, scenario: Scenario, caller: Caller) -> None:
        values = {caller.variables.get(name, "") for job in scenario.jobs.values() for name in job.pass_env}
        values.update(secret_values(scenario).values())
        pieces = {line for value in values for line in value.splitlines() if len(line) >= _SHORTEST_SECRET}
        spelled = "\n".join(_texts_in(document_of(scenario) | {"project": ""})) if pieces else ""
        # What the scenario spells out is stored with it, and checks could not follow paths or addresses with holes.
        self._values = [
            each
            for each in pieces
            if each not in spelled and each not in _OWN_ADDRESSES and not (each[0] == "/" and os.path.exists(each))
        ]
        self.longest = max((len(os.fsencode(value)) for value in self._values), default=0)
        self._run: RunStarted | None = None
        self._checked_files: list[str] = []
        self._spare([scenario.project])

    def __bool__(self) -> bool:
        return bool(self._values)

    def learn(self, run: RunStarted, checked_files: list[str]) -> None:
        """The run's own places stay whole, as do the files that checks name by pattern."""
        self._run, self._checked_files = run, checked_files
        addresses = [
            *run.addresses.values(),
            *run.second_addresses.values(),
            *run.dead_addresses.values(),
            *_OWN_ADDRESSES,
        ]
        self._spare([run.project, run.home, *run.shared, *run.private, *run.libraries, *addresses])

    def _spare(self, places: list[str]) -> None:
        self._spared = {place for place in places if any(value in place for value in self._values)}
        self._pattern = self._finder(self._values)
        self._bytes_pattern = re.compile(os.fsencode(self._pattern.pattern))

    def _finder(self, values: Iterable[str]) -> re.Pattern[str]:
        def any_of(texts: Iterable[str]) -> str:
            return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

        return re.compile(f"({any_of(self._spared)})|{any_of(values)}")

    def mask_bytes(self, data: bytes) -> bytes:
        """Keeps the length, so that a binary file keeps its layout."""
        if not any(os.fsencode(value) in data for value in self._values):
            return data
        return self._bytes_pattern.sub(lambda found: found[1] or b"*" * len(found[0]), data)

    def mask(self, text: str) -> str:
        return str(_masked(text, self._pattern)) if self else text

    def mask_event(self, event: SomeEvent) -> SomeEvent:
        if not self or isinstance(event, RunStarted):
            return event
        masked = event.copy()
        is_built_in = event.TAG in KINDS
        for field in event.FIELDS.keys() - (_EVENT_CODES if is_built_in else {"process"}):
            setattr(masked, field, _masked(getattr(event, field), self._pattern, keys_too=not is_built_in))
        if isinstance(event, FileChanged | FileKept) and isinstance(masked, FileChanged | FileKept):
            if self._checks_of(masked.path) != self._checks_of(event.path):
                masked.path = event.path
        return masked

    def _checks_of(self, path: str) -> list[bool]:
        run = self._run
        return [matches(pattern, path, run.project, run.home) for pattern in self._checked_files] if run else []

    def mask_result(self, result: BaseModel) -> None:
        if self:
            lengths = ((value, n) for value in self._values for n in range(_SHORTEST_BEGINNING, min(len(value), 400)))
            _mask_in_place(result, self._finder({*self._values, *(value[:length] for value, length in lengths)}))


def _masked(value: Any, pattern: re.Pattern[str], keys_too: bool = False) -> Any:
    def inner(each: Any) -> Any:
        return _masked(each, pattern, keys_too)

    if isinstance(value, str):
        return pattern.sub(lambda found: found[1] or "*" * len(found[0]), value)
    if isinstance(value, dict):
        return {inner(key) if keys_too else key: inner(each) for key, each in value.items()}
    if isinstance(value, BaseModel):
        _mask_in_place(value, pattern)
    return list(map(inner, value)) if isinstance(value, list | tuple) else value


def _mask_in_place(record: BaseModel, pattern: re.Pattern[str]) -> None:
    for field in type(record).model_fields.keys() - _RESULT_CODES:
        setattr(record, field, _masked(getattr(record, field), pattern))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)

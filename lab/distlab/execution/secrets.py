"""Keeps the values of the caller's variables out of everything that a run stores."""

from __future__ import annotations

import os
from typing import Any

from distlab.scenario.model.scenario import Scenario

# Shorter values are switches and counts. Masking every "1" would ruin the logs and protect nothing.
_SHORTEST_SECRET = 6


class Secrets:
    def __init__(self, scenario: Scenario) -> None:
        values = {os.environ.get(name, "") for job in scenario.jobs.values() for name in job.pass_env}
        pieces = {line for value in values for line in value.splitlines() if len(line) >= _SHORTEST_SECRET}
        # A folder's name is no secret, and the checks could not follow paths with holes in them.
        secret = (each for each in pieces if not (each.startswith("/") and os.path.exists(each)))
        self._values = sorted(secret, key=len, reverse=True)
        self.longest = max((len(os.fsencode(value)) for value in self._values), default=0)

    def mask_bytes(self, data: bytes) -> bytes:
        """Keeps the length, so that a binary file keeps its layout."""
        for value in map(os.fsencode, self._values):
            data = data.replace(value, b"*" * len(value))
        return data

    def mask(self, value: Any) -> Any:
        if not self._values:
            return value
        if isinstance(value, str):
            for secret in self._values:
                value = value.replace(secret, "*" * len(secret))
            return value
        if isinstance(value, dict):
            return {key: each if key in ("event", "job") else self.mask(each) for key, each in value.items()}
        return [self.mask(each) for each in value] if isinstance(value, list) else value

"""What a check can ask to have recorded, beyond what every run records."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from distlab.protocol.events import Event
from distlab.scenario.model.sources import Source


class Probe:
    """Code that runs at the start of each of the jobs' Python processes.

    `code` is a function, or a module that has the function `install`. Either is called with `settings`, which are
    plain values. Its source is copied to the nodes, so its package need not be installed there.
    """

    def __init__(self, code: Callable[..., object] | ModuleType, /, **settings: Any) -> None:
        self.code = code
        self.name: str = code.__name__.rpartition(".")[2]
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))

    @property
    def is_the_labs(self) -> bool:
        return isinstance(self.code, ModuleType) and self.code.__name__.startswith("distlab.")


@dataclass(frozen=True)
class WatchFiles:
    """Changes to these files get the line of code behind them, and the files are stored, wherever they lie."""

    pattern: str


@dataclass(frozen=True)
class ReadValues:
    """Once the jobs have ended, what a source holds becomes `Reading` events. `distlab.record` needs none."""

    source: Source
    of_each_rank: bool = False


Observation = Probe | WatchFiles | ReadValues


@dataclass(frozen=True)
class PackagedProbe:
    """A probe as the nodes get it: one of the lab's own modules, which they have, or else a module's source."""

    module: str | None = None
    source: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Observations:
    """What all of a run's checks have asked for."""

    checks: list[str] = field(default_factory=list)
    events: list[type[Event]] = field(default_factory=list)
    probes: dict[str, PackagedProbe] = field(default_factory=dict)
    """By their names in the history."""
    file_patterns: list[str] = field(default_factory=list)
    reads: list[ReadValues] = field(default_factory=list)

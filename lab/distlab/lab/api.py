"""The Python API that `distlab` exports. Every later release keeps it working. See docs/reference/python.md."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.history.result import Result
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner
from distlab.lab.stored import StoredRun, open_stored
from distlab.scenario.loading import loader
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.scenario import Scenario

PathLike = str | os.PathLike[str]
ScenarioSource = PathLike | Mapping[str, Any] | Scenario | None


def load_scenario(source: ScenarioSource = None, *, base: PathLike | None = None, **options: Any) -> Scenario:
    """A scenario from a file, a folder, a bundled name or a dict, or with none, from `command=`.

    `options` are those of `distlab run`, by their Python names. Relative paths count from `base`, by default the
    current folder. Raises ScenarioError, with the file and the line, if anything is wrong.
    """
    return _load(source, options, Caller.now(), base)


def _load(source: ScenarioSource, options: dict[str, Any], caller: Caller, base: PathLike | None = None) -> Scenario:
    given = Path(source) if isinstance(source, os.PathLike) else dict(source) if isinstance(source, Mapping) else source
    return loader.load_scenario(given, Overrides.from_keywords(options), base=Path(base or "."), caller=caller)


def open_run(folder: PathLike) -> StoredRun:
    """A run folder of this release or of an earlier one. Raises ScenarioError if it is none."""
    return open_stored(folder, Caller.now())


class Lab:
    """Runs scenarios, from any number of threads. Warm interpreters last until it is closed.

    Each run reads the process's variables and current folder once, as it begins. `environment` and `folder` take
    their place for every run of this lab.
    """

    def __init__(self, *, environment: Mapping[str, str] | None = None, folder: PathLike | None = None) -> None:
        self._fixed: dict[str, Any] = {} if environment is None else {"variables": dict(environment)}
        if folder is not None:
            self._fixed["folder"] = Caller.now().path(folder).resolve()
            if not self._fixed["folder"].is_dir():
                raise ScenarioError(f"folder: {os.fspath(folder)} is not a folder")
        self._runner = Runner()

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.close()

    def run(
        self,
        source: ScenarioSource = None,
        *,
        base: PathLike | None = None,
        runtime: str | None = None,
        seed: int | None = None,
        out: PathLike | None = None,
        cell: str | int | None = None,
        repeat: int = 1,
        at_once: int | None = None,
        watch: bool = True,
        **options: Any,
    ) -> Result:
        """Runs what `load_scenario` makes of `source`, `base` and `options`. A fail is returned, and not raised.

        Raises ScenarioError before anything starts, and KeyboardInterrupt only once the cluster is gone.
        """
        for name, number in {"repeat": repeat, "at_once": 1 if at_once is None else at_once, "seed": seed or 0}.items():
            if not isinstance(number, int) or (number < 1 and name != "seed"):
                raise ScenarioError(f"{name}: expected a whole number{' above 0' * (name != 'seed')}, not {number!r}")
        caller = dataclasses.replace(Caller.now(), **self._fixed)
        how = RunOptions(
            caller=caller,
            runtime=runtime,
            seed=seed,
            out=None if out is None else Path(out),
            cell=None if cell is None else str(cell),
            repeat=repeat,
            at_once=at_once,
            watched=watch,
        )
        return self._runner.run(_load(source, options, caller, base), how)

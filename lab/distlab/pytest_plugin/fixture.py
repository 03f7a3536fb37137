"""What the `lab` fixture gives a test."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

from distlab.history.result import Result
from distlab.lab.options import RunOptions
from distlab.pytest_plugin import CURRENT_ITEM
from distlab.pytest_plugin.runs import Runs
from distlab.scenario.model.scenario import Scenario


class LabFixture:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._runs = Runs.of(config)

    def run(
        self,
        scenario: str | os.PathLike[str] | dict[str, Any] | Scenario | None = None,
        *,
        runtime: str | None = None,
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        **overrides: Any,
    ) -> Result:
        """Runs a scenario file, a bundled name, a dict, or only `command=`. A fail is returned, not raised.

        `overrides` are the options of `distlab run`, by their Python names. A bad scenario raises ScenarioError.
        """
        __tracebackhide__ = True
        item = self._config.stash[CURRENT_ITEM]
        source = Path(scenario) if isinstance(scenario, os.PathLike) else scenario
        loaded = self._load(source, overrides, item.path.parent)
        result = self._runs.run(
            loaded, RunOptions(runtime=runtime, seed=seed, out=Path(out) if out else None), item.nodeid
        )
        self._runs.record(item, loaded, result, "fixture")
        return result

    def _load(self, source: Any, overrides: dict[str, Any], beside_test: Path) -> Scenario:
        here = Path.cwd()
        # A test that has changed folder means that one. Otherwise, where pytest was started must not matter.
        has_moved = here != self._config.invocation_params.dir
        bases = [*[here] * has_moved, beside_test, here, self._config.rootpath]
        if (project := overrides.get("project")) is not None:
            project = os.path.expanduser(project)
            overrides = overrides | {"project": str((_holder([project], bases) or here) / project)}
        if isinstance(source, str | Path):
            return self._runs.load(source, _holder([str(source)], bases), **overrides)
        if isinstance(source, dict) and isinstance(project := source.get("project"), str | Path):
            return self._runs.load(source, _holder([str(project)], bases), **overrides)
        scenario = self._runs.load(source, **overrides)
        words = [
            word for job in scenario.jobs.values() for word in job.argv if word.endswith((".py", ".sh", ".sbatch"))
        ]
        base = _holder([word for word in words if not os.path.isabs(word)], [here, *bases])
        return scenario if base in (here, None) else self._runs.load(source, base, **overrides)


def _holder(names: list[str], folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if any(os.path.exists(folder / name) for name in names)), None)

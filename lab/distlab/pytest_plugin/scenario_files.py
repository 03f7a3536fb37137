"""A scenario file as tests, one for each cell of its matrix."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from distlab.base.errors import LabError, ScenarioError
from distlab.history.result import Result
from distlab.lab.options import RunOptions
from distlab.pytest_plugin.folders import as_typed
from distlab.pytest_plugin.reports import plain_traceback
from distlab.pytest_plugin.runs import Runs
from distlab.report.terminal.progress import Progress, make_progress
from distlab.report.text import for_log
from distlab.report.verdict import verdict_text
from distlab.report.wording import gist
from distlab.scenario.matrix import Cell, cells


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            all_cells = cells(Runs.of(self.config).load(self.path))
        except ScenarioError as error:
            raise self.CollectError(str(error)) from None
        # Checkouts on two hosts may have different names, and their tests must not.
        folder = "scenario" if self.path.parent == self.config.rootpath else self.path.parent.name
        name = self.path.name.removesuffix("scenario.yaml").rstrip(".") or folder
        for cell in all_cells:
            yield ScenarioTest.from_parent(self, name=f"{name}[{cell.name}]" if cell.name else name, cell=cell)


class ScenarioTest(pytest.Item):
    def __init__(self, *, cell: Cell, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell = cell
        self.add_marker("distlab_scenario")

    def runtest(self) -> None:
        runs, scenario = Runs.of(self.config), self.cell.scenario
        try:
            with self._progress(runs) as progress:
                result = runs.run(scenario, RunOptions(progress=progress), self.nodeid)
        except (ScenarioError, LabError) as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        result.cell = self.cell.name or None
        runs.record(self, scenario, result, "scenario")
        if result.verdict != "pass":
            raise NotPassed(result, self._command_for(result))

    @contextlib.contextmanager
    def _progress(self, runs: Runs) -> Iterator[Progress]:
        """Whoever runs one scenario file is waiting for it, and sees it run, as anyone does under `-s`."""
        is_alone = all(item.path == self.path for item in self.session.items) and self.config.get_verbosity() >= 0
        is_wanted = is_alone or self.config.getoption("capture", None) == "no"
        with runs.terminal() if is_wanted else contextlib.nullcontext() as terminal:
            if not terminal:
                yield Progress()
                return
            from rich.console import Console

            terminal.write("\n", flush=True)
            console = Console(no_color=not terminal.hasmarkup)
            with make_progress(console, verbose=self.config.get_verbosity() > 1) as progress:
                yield progress

    def _command_for(self, result: Result) -> str:
        words = ["distlab", "run", as_typed(self.config, self.path)]
        for flag, value in (("--cell", result.cell), ("--runtime", result.runtime), ("--seed", result.seed)):
            words += [flag, str(value)] if value is not None else []
        if self.config.getoption("distlab_warm") and self.cell.scenario.warm is True:
            words.append("--warm")
        return shlex.join(words)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, NotPassed):
            return plain_traceback(excinfo.value.text, str(excinfo.value))
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"


class NotPassed(Exception):
    """A run failed or is unknown, which under pytest is a failure too."""

    def __init__(self, result: Result, reproduce: str) -> None:
        super().__init__(for_log(gist(result).split("\n")[0]))
        self.text = verdict_text(result, reproduce=reproduce)

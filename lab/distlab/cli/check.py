"""`distlab check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from distlab.checks.judging import judge
from distlab.errors import ScenarioError
from distlab.history.folder import RunFolder
from distlab.history.result import EXIT_STATUS, Result, worst
from distlab.report.verdict import print_verdict
from distlab.scenario.loading import load_stored
from distlab.scenario.matrix import cells

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def check_command(run: RunArgument) -> None:
    """Judge a stored run again, with no cluster. The folder is not changed."""
    result = judge_stored(RunFolder(run.resolve()))
    print_verdict(result, Console())
    raise typer.Exit(EXIT_STATUS[result.verdict])


def judge_stored(folder: RunFolder) -> Result:
    if not folder.scenario_file.is_file():
        raise ScenarioError(f"{folder.path} is not a run folder: it has no scenario.yaml")
    if folder.result_file.exists():
        folder.read_result()
    scenario = load_stored(folder.scenario_file)
    if not scenario.matrix:
        result = judge(scenario, folder.read_history())
    else:
        results = []
        for cell in cells(scenario):
            stored = RunFolder(folder.cells / cell.name)
            each = judge_stored(stored) if stored.history_file.exists() else Result(verdict="unknown")
            results.append(each.model_copy(update={"cell": cell.name}))
        result = Result(verdict=worst(each.verdict for each in results), runtime=results[0].runtime, cells=results)
    result.folder = str(folder.path)
    return result

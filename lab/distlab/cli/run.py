"""`distlab run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from distlab.cli.options import (
    CellOption,
    JunitOption,
    KeepOption,
    NoWatchOption,
    OutOption,
    ParallelOption,
    RepeatOption,
    Request,
    RuntimeOption,
    SeedOption,
    VerboseOption,
    takes_scenario,
)
from distlab.scenario.model.scenario import Scenario

if TYPE_CHECKING:
    from distlab.lab.options import RunOptions


@takes_scenario
def run_command(
    request: Request,
    runtime: RuntimeOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    cell: CellOption = None,
    repeat: RepeatOption = 1,
    at_once: ParallelOption = None,
    junit: JunitOption = None,
    keep: KeepOption = False,
    no_watch: NoWatchOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Run a scenario, or a COMMAND, on a simulated cluster and verify it.

    Exit status: 0 pass, 1 fail, 2 bad scenario or usage, 3 unknown, 130 interrupted.
    """
    scenario = request.load()
    from distlab.lab.options import RunOptions

    options = RunOptions(
        runtime=runtime, seed=seed, out=out, watched=not no_watch, cell=cell, repeat=repeat, at_once=at_once
    )
    run_and_exit(request, scenario, options, junit=junit, keep=keep, verbose=verbose)


def run_and_exit(
    request: Request, scenario: Scenario, options: RunOptions, *, junit: Path | None, keep: bool, verbose: bool
) -> None:
    from distlab.cli.live_view import run_in_view
    from distlab.cli.publishing import exit_status, prepare_junit, tell_ci

    prepare_junit(junit)
    result = run_in_view(lambda lab, each: lab.run(scenario, each), options, keep=keep, verbose=verbose)
    name = request.source if request.source not in (None, ".") else None
    tell_ci(result, name or Path(scenario.project).name, scenario.project, junit)
    raise typer.Exit(exit_status(result))

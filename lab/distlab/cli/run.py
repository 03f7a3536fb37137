"""`distlab run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from distlab.cli.options import (
    CellOption,
    JunitOption,
    KeepOption,
    OutOption,
    ParallelOption,
    RepeatOption,
    Request,
    RuntimeOption,
    SeedOption,
    VerboseOption,
    takes_scenario,
)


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
    no_watch: Annotated[
        bool, typer.Option("--no-watch", help="Lets gdb and strace attach. Files and ports are then unknown.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Run a scenario, or a COMMAND, on a simulated cluster and verify it.

    Exit status: 0 pass, 1 fail, 2 bad scenario or usage, 3 unknown, 130 interrupted.
    """
    scenario = request.load()
    from distlab.cli.live_view import run_in_view
    from distlab.cli.publishing import exit_status, prepare_junit, tell_ci
    from distlab.lab.options import RunOptions

    prepare_junit(junit)
    options = RunOptions(
        runtime=runtime, seed=seed, out=out, watched=not no_watch, cell=cell, repeat=repeat, at_once=at_once
    )
    result = run_in_view(lambda lab, each: lab.run(scenario, each), options, keep=keep, verbose=verbose)
    name = request.source if request.source not in (None, ".") else None
    tell_ci(result, name or Path(scenario.project).name, scenario.project, junit)
    raise typer.Exit(exit_status(result))

"""`distlab run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from distlab.cli.options import RuntimeOption, takes_scenario
from distlab.history.result import EXIT_STATUS
from distlab.report.progress import make_progress
from distlab.report.verdict import print_verdict
from distlab.runner import Interrupted, Lab, RunOptions
from distlab.scenario.model import Scenario


@takes_scenario
def run_command(
    scenario: Scenario,
    runtime: RuntimeOption = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Fixes the lab's own choices.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder, new or empty.")] = None,
    watch: Annotated[bool, typer.Option(help="--no-watch lets gdb and strace attach.")] = True,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show all of the ranks' output.")] = False,
) -> None:
    """Run a scenario, or a COMMAND, on a simulated cluster and verify it."""
    console = Console()
    try:
        with Lab() as lab, make_progress(console, verbose=verbose) as progress:
            result = lab.run(scenario, RunOptions(runtime, seed, out, watch, progress))
    except Interrupted as interruption:
        result = interruption.result
    print_verdict(result, console)
    raise typer.Exit(130 if result.interrupted else EXIT_STATUS[result.verdict])

"""`distlab hunt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from distlab.cli.hunt_display import HuntProgress, print_summary
from distlab.cli.options import KeepWarmOption, RuntimeOption, keep_warm_seconds, takes_scenario
from distlab.cli.publishing import say_how_it_is_kept
from distlab.history.result import EXIT_STATUS
from distlab.hunt.hunting import DEFAULT_BUDGET_S, HuntOptions, hunt
from distlab.lab.runner import Runner
from distlab.scenario.model.durations import seconds_above_zero
from distlab.scenario.model.scenario import Scenario

_HARSH_HELP = "Also try odd names and networks, taken ports and a wrong clock, on which a correct job can fail."


@takes_scenario
def hunt_command(
    scenario: Scenario,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long to search, such as 90 or 10m.")] = (
        f"{DEFAULT_BUDGET_S:g}"
    ),
    harsh: Annotated[bool, typer.Option("--harsh", help=_HARSH_HELP)] = False,
    first: Annotated[bool, typer.Option("--first", help="Stop at the first failure that is confirmed.")] = False,
    runtime: RuntimeOption = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Fixes the lab's own choices.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The hunt's folder, new or empty.")] = None,
    keep_warm: KeepWarmOption = None,
) -> None:
    """Search for the smallest cluster on which a job fails, and write a scenario that fails every time."""
    is_told_cold = "warm" in scenario.model_fields_set and scenario.warm is False
    options = HuntOptions(
        seconds_above_zero("--budget", budget), out, runtime, seed, harsh, first, starts_warm=not is_told_cold
    )
    console, keep_warm_s = Console(), keep_warm_seconds(keep_warm, is_told_cold)
    with Runner(keep_warm_s) as lab:
        with HuntProgress(console, options.budget_s) as progress:
            outcome, folder = hunt(lab, scenario, options, progress)
        print_summary(outcome, folder, console)
        if keep_warm_s:
            say_how_it_is_kept(lab.kept_by, keep_warm_s, runtime)
    raise typer.Exit(130 if outcome.interrupted else EXIT_STATUS[outcome.verdict])

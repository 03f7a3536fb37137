"""`distlab hunt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from distlab.base.errors import ScenarioError
from distlab.cli.hunt_display import HuntProgress, print_summary
from distlab.cli.options import RuntimeOption, takes_scenario
from distlab.history.result import EXIT_STATUS
from distlab.hunt.hunting import DEFAULT_BUDGET_S, HuntOptions, hunt
from distlab.lab.runner import Runner
from distlab.scenario.model.parts import Seconds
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
) -> None:
    """Search for the smallest cluster on which a job fails, and write a scenario that fails every time."""
    is_told_cold = "warm" in scenario.model_fields_set and scenario.warm is False
    options = HuntOptions(_seconds(budget), out, runtime, seed, harsh, first, starts_warm=not is_told_cold)
    console = Console()
    with Runner() as lab, HuntProgress(console, options.budget_s) as progress:
        outcome, folder = hunt(lab, scenario, options, progress)
    print_summary(outcome, folder, console)
    raise typer.Exit(130 if outcome.interrupted else EXIT_STATUS[outcome.verdict])


def _seconds(budget: str) -> float:
    try:
        if seconds := TypeAdapter[float](Seconds).validate_python(budget):
            return seconds
    except ValidationError:
        pass
    raise ScenarioError(f"--budget takes a time above 0, such as 90 or 10m, not {budget!r}")

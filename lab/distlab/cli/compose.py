"""`distlab compose`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from distlab.base.caller import Caller
from distlab.cli.options import takes_scenario
from distlab.scenario.model.scenario import Scenario


@takes_scenario
def compose_command(
    scenario: Scenario,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="- is standard output. [default: compose.yaml]")
    ] = None,
    cell: Annotated[str | None, typer.Option(metavar="NAME", help="A matrix's cell. [default: the first]")] = None,
) -> None:
    """Write a Compose file that runs the scenario's jobs without the lab."""
    from distlab.compose.export import export

    sys.stdout.write(export(scenario, Caller.now(), out, cell))

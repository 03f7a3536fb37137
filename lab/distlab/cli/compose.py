"""`distlab compose`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from distlab.cli.options import takes_scenario
from distlab.scenario.model import Scenario


@takes_scenario
def compose_command(
    scenario: Scenario,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to write it; - is standard output.")] = None,
) -> None:
    """Write a Compose file that runs the scenario's jobs without the lab."""
    from distlab.compose.export import export

    sys.stdout.write(export(scenario, out))

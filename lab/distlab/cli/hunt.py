"""`distlab hunt`."""

from __future__ import annotations

from distlab.cli.options import takes_scenario
from distlab.errors import LabError
from distlab.scenario.model import Scenario


@takes_scenario
def hunt_command(scenario: Scenario) -> None:
    """Search for the smallest cluster on which a job fails."""
    raise LabError("the search is not built yet")

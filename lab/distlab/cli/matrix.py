"""`distlab matrix`."""

from __future__ import annotations

import json

from distlab.cli.options import takes_scenario
from distlab.scenario.matrix import cells
from distlab.scenario.model.scenario import Scenario


@takes_scenario
def matrix_command(scenario: Scenario) -> None:
    """Print the cells as JSON for a GitHub Actions matrix.

    Each entry has the value of every axis, and the `cell` to give to `distlab run --cell`.
    """
    # One line, because a step's output in $GITHUB_OUTPUT ends at the first line break.
    print(json.dumps({"include": [{"cell": cell.name or "0", **cell.values} for cell in cells(scenario)]}))

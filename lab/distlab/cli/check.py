"""`distlab check`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from distlab.cli.options import JunitOption, RunArgument
from distlab.cli.stored import find_run
from distlab.history.result import EXIT_STATUS


def check_command(
    run: RunArgument = None,
    junit: JunitOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as in result.json.")] = False,
) -> None:
    """Judge a stored run again, with no cluster.

    The folder is not changed. Exit status: 0 pass, 1 fail, 2 not a run folder, 3 unknown.
    """
    from distlab.cli.publishing import prepare_junit, show_verdict, tell_ci
    from distlab.report.terminal.progress import open_console

    prepare_junit(junit)
    stored = find_run(run)
    result = stored.judge()
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=2))
    else:
        show_verdict(result, open_console())
    if junit:
        project = stored.scenario.project
        tell_ci(result, Path(project).name, project, junit, github=False)
    raise typer.Exit(EXIT_STATUS[result.verdict])

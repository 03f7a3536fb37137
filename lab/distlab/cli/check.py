"""`distlab check`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from distlab.cli.options import JunitOption, RunArgument
from distlab.cli.stored import is_run_folder, open_run, parts_of, stored_result
from distlab.history.folder import RunFolder
from distlab.history.result import EXIT_STATUS, CheckResult, Result
from distlab.scenario.loading.loader import load_stored
from distlab.scenario.matrix import cells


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
    folder = open_run(run)
    result = judge_stored(folder)
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=2))
    else:
        show_verdict(result, open_console())
    if junit:
        project = load_stored(folder.scenario_file).project
        tell_ci(result, Path(project).name, project, junit, github=False)
    raise typer.Exit(EXIT_STATUS[result.verdict])


def judge_stored(folder: RunFolder) -> Result:
    from distlab.checks.judging import judge

    stored = stored_result(folder)
    scenario = load_stored(folder.scenario_file)
    if folder.history_file.exists():
        result = judge(scenario, folder.read_history())
    else:
        result = _judge_parts(folder, stored, len(cells(scenario)))
    if stored:
        result.seed, result.seconds, result.cell = stored.seed, stored.seconds, stored.cell
        result.interrupted = stored.interrupted
    result.folder = str(folder.path)
    return result


def _judge_parts(folder: RunFolder, stored: Result | None, cell_count: int) -> Result:
    from distlab.lab.batch import combine

    results = []
    for part in parts_of(folder):
        result = judge_stored(part) if is_run_folder(part.path) else _unknown(f"cells/{part.path.name} is missing")
        results.append(result.model_copy(update={"cell": part.path.name}))
    # Only the stored result knows how many runs were planned, and whether they all took place.
    own = stored.checks if stored else _unknown("the lab ended before it had judged all the runs").checks
    return combine(results, 0 if own else cell_count, own)


def _unknown(reason: str) -> Result:
    return Result(verdict="unknown", checks=[CheckResult(name="run", verdict="unknown", reason=reason)])

"""`distlab replay`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from distlab.base.errors import ScenarioError
from distlab.cli.options import (
    JunitOption,
    KeepOption,
    OutOption,
    ParallelOption,
    RepeatOption,
    RunArgument,
    RuntimeOption,
    VerboseOption,
)
from distlab.cli.stored import find_run
from distlab.history.folder import RunFolder
from distlab.lab.stored import StoredRun
from distlab.protocol.events import RunStarted
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.scenario import Scenario

ProjectOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the project is now, for a run from another machine.")
]


def replay_command(
    run: RunArgument = None,
    project: ProjectOption = None,
    runtime: RuntimeOption = None,
    out: OutOption = None,
    repeat: RepeatOption = 1,
    at_once: ParallelOption = None,
    junit: JunitOption = None,
    keep: KeepOption = False,
    watch: Annotated[bool | None, typer.Option(help="As for run. [default: as it was]", show_default=False)] = None,
    verbose: VerboseOption = False,
) -> None:
    """Run a stored run's scenario again, with the same seed and choices.

    Says whether the same findings came back, and whether the project has changed. The exit status is the new run's.
    """
    from distlab.cli.live_view import run_in_view
    from distlab.cli.publishing import exit_status, prepare_junit, say, tell_ci
    from distlab.lab.batch import PlannedRun, new_seed, plan_runs
    from distlab.lab.options import RunOptions
    from distlab.report.terminal.replay import compare
    from distlab.scenario.matrix import Cell

    stored = find_run(run)
    before = stored.result or stored.judge()
    prepare_junit(junit)
    parts = list(stored.cells.values())
    if parts and repeat > 1:
        raise ScenarioError(f"--repeat needs a single run; name one of those in {RunFolder(stored.folder).cells}")
    planned, starts = [], []
    for part in parts or [stored]:
        files = RunFolder(part.folder)
        start = next(iter(files.read_history().of(RunStarted)), None) if files.history_file.exists() else None
        seed = start.seed if start else new_seed() if before.seed is None else before.seed
        scenario = _as_it_ran(part, start, project)
        planned.append(PlannedRun(part.folder.name if parts else before.cell or "", scenario, seed))
        starts.append(start)
    whole = _as_it_ran(stored, None, project) if parts else planned[0].scenario
    changes = list(dict.fromkeys(_changes([each.scenario for each in planned], starts)))
    if repeat > 1:
        planned = plan_runs([Cell("", {}, whole)], repeat, planned[0].seed)
    was_watched = all(start.watched for start in starts if start)
    is_watched = was_watched if watch is None else watch
    options = RunOptions(runtime=runtime or before.runtime, out=out, watched=is_watched, at_once=at_once)
    result = run_in_view(lambda lab, each: lab.run_planned(whole, planned, each), options, keep=keep, verbose=verbose)
    say("")
    for label, texts in (("replay", compare(before, result)), ("project", changes)):
        for index, text in enumerate(texts):
            say(f"{'' if index else label:11}{text}")
    tell_ci(result, Path(whole.project).name, whole.project, junit)
    raise typer.Exit(exit_status(result))


def _as_it_ran(stored: StoredRun, start: RunStarted | None, project: Path | None) -> Scenario:
    scenario = stored.scenario
    if project is None and not os.path.isdir(scenario.project):
        raise ScenarioError(f"the run's project, {scenario.project}, is not here; say where it is with --project DIR")
    overrides = Overrides.from_options(project=project and str(project))
    build = scenario.cluster.build
    if project and build and Path(build).is_relative_to(scenario.project):
        overrides.replace["cluster.build"] = str(project.resolve() / Path(build).relative_to(scenario.project))
    # `auto` chose by what that machine had.
    if start and start.gpus == "none" and scenario.cluster.gpus == "auto":
        overrides.replace["cluster.gpus"] = "none"
    return load_scenario(scenario, overrides)


def _changes(scenarios: list[Scenario], starts: list[RunStarted | None]) -> Iterator[str]:
    from distlab.cluster.project_scan import scan_project

    now = {project: scan_project(project).fingerprint for project in {each.project for each in scenarios}}
    for scenario, start in zip(scenarios, starts, strict=True):
        if not start or not start.fingerprint:
            yield "not compared: that run did not record its state"
        elif start.fingerprint == now[scenario.project]:
            yield "unchanged since that run, as far as its code and configuration go"
        else:
            yield "has changed since that run"
        for name in (name for job in scenario.jobs.values() for name in job.pass_env if name not in os.environ):
            yield f"the job takes {name} from your variables, and it is not set"

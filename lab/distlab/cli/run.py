"""`distlab run`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from distlab.base.errors import ScenarioError
from distlab.cli.options import (
    CellOption,
    JunitOption,
    KeepOption,
    KeepWarmOption,
    NoWatchOption,
    OutOption,
    ParallelOption,
    RepeatOption,
    Request,
    RuntimeOption,
    SeedOption,
    VerboseOption,
    keep_warm_seconds,
    takes_scenario,
)
from distlab.scenario.loading.loader import find_scenario
from distlab.scenario.model.scenario import Scenario

if TYPE_CHECKING:
    from distlab.history.result import Result
    from distlab.lab.options import RunOptions


@takes_scenario
def run_command(
    request: Request,
    runtime: RuntimeOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    cell: CellOption = None,
    repeat: RepeatOption = 1,
    at_once: ParallelOption = None,
    junit: JunitOption = None,
    keep: KeepOption = False,
    keep_warm: KeepWarmOption = None,
    no_watch: NoWatchOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Run a scenario, or a COMMAND, on a simulated cluster and verify it.

    Exit status: 0 pass, 1 fail, 2 bad scenario or usage, 3 unknown, 130 interrupted.
    """
    from distlab.lab.options import RunOptions

    def load() -> Scenario:
        wants_warm = keep_warm is not None or (request.reruns and not no_watch)
        return request.load(**warm_by_default(request.preview()) if wants_warm else {})

    options = RunOptions(
        runtime=runtime, seed=seed, out=out, watched=not no_watch, cell=cell, repeat=repeat, at_once=at_once
    )
    run_and_exit(request, load, options, junit=junit, keep=keep, keep_warm=keep_warm, verbose=verbose)


def warm_by_default(given: Scenario) -> dict[str, Any]:
    return {} if "warm" in given.model_fields_set or "warm" in given.matrix else {"warm": True}


def run_and_exit(
    request: Request,
    load: Callable[[], Scenario],
    options: RunOptions,
    *,
    junit: Path | None,
    keep: bool,
    keep_warm: str | None,
    verbose: bool,
) -> None:
    from distlab.cli.live_view import run_in_view
    from distlab.cli.publishing import exit_status, prepare_junit, tell_ci

    def publish(scenario: Scenario, result: Result) -> None:
        name = request.source if request.source not in (None, ".") else None
        tell_ci(result, name or Path(scenario.project).name, scenario.project, junit)

    scenario = load()
    is_cold = not (options.watched and (scenario.warm or "warm" in scenario.matrix))
    keep_warm_s = keep_warm_seconds(keep_warm, is_cold)
    prepare_junit(junit)
    if request.reruns:
        from distlab.cli.watch import Watch

        if keep:
            raise ScenarioError("--keep holds one cluster and starts no more runs, so it cannot go with `watch`")
        file = find_scenario(request.scenario_name, options.caller) if request.scenario_name else None
        Watch(
            load=load,
            file=file,
            options=options,
            keep_warm_s=keep_warm_s,
            verbose=verbose,
            publish=publish,
            junit=junit,
        ).run_until_interrupted(scenario)
    result = run_in_view(
        lambda lab, each: lab.run(scenario, each), options, keep=keep, verbose=verbose, keep_warm_s=keep_warm_s
    )
    publish(scenario, result)
    raise typer.Exit(exit_status(result))

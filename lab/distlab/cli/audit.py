"""`distlab audit`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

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
    takes_scenario,
)
from distlab.cli.run import run_and_exit, warm_by_default
from distlab.scenario.model.scenario import Scenario

_BUDGET_HELP = "How long the audit may take, such as 90 or 20m. [default: 600]"
_PRIVATE_HELP = "Your nodes share no folder, so do not try a shared disk."


@takes_scenario
def audit_command(
    request: Request,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help=_BUDGET_HELP)] = None,
    private_disks: Annotated[bool, typer.Option("--private-disks", help=_PRIVATE_HELP)] = False,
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
    """Test that a job resumes, trains on N ranks as on one, and publishes the right results.

    It is a run with every check on, which also tries other disks and conditions. It starts warm, and a COMMAND gets
    2 nodes of 2 ranks.

    Exit status: 0 pass, 1 fail, 2 bad scenario or usage, 3 unknown, 130 interrupted.
    """
    own = {"budget": budget, "audit.disks": False if private_disks else None}
    from distlab.lab.options import RunOptions

    def load() -> Scenario:
        return request.load(**own, **_defaults(request, request.preview()))

    options = RunOptions(
        runtime=runtime, seed=seed, out=out, watched=not no_watch, cell=cell, repeat=repeat, at_once=at_once
    )
    run_and_exit(request, load, options, junit=junit, keep=keep, keep_warm=keep_warm, verbose=verbose)


def _defaults(request: Request, given: Scenario) -> dict[str, Any]:
    """What an audit does unless the scenario or an option says otherwise."""
    defaults: dict[str, Any] = warm_by_default(given) | ({} if given.audit else {"audit": True})
    job = given.jobs[given.main_job]
    if request.is_a_command and "ranks_per_node" not in job.model_fields_set and not job.traits.fixes_shape:
        defaults["ranks_per_node"] = 2
    return defaults

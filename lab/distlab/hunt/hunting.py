"""Joins the parts of a hunt."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from distlab.base.caller import Caller
from distlab.cluster.conditions import find_faketime
from distlab.cluster.disks import require_mounts
from distlab.history.folder import RunFolder
from distlab.hunt.plan import Scope
from distlab.hunt.repro import write_record, write_repro
from distlab.hunt.result import HuntResult
from distlab.hunt.search import Search
from distlab.hunt.trial_runner import LabRunner, Listener
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner, new_run_path
from distlab.runtimes.registry import candidates
from distlab.scenario.matrix import cells
from distlab.scenario.model.scenario import Scenario
from distlab.trials.space import Space

DEFAULT_BUDGET_S = 300.0


@dataclass(frozen=True)
class HuntOptions:
    budget_s: float = DEFAULT_BUDGET_S
    out: Path | None = None
    runtime: str | None = None
    seed: int | None = None
    harsh: bool = False
    stops_at_first: bool = False
    starts_warm: bool = True
    caller: Caller = field(default_factory=Caller.now)


def hunt(
    lab: Runner, scenario: Scenario, options: HuntOptions, listener: Listener | None = None
) -> tuple[HuntResult, Path]:
    """The outcome and the hunt's folder, after Ctrl-C too. Raises ScenarioError only before anything starts."""
    first, *other_cells = cells(scenario)
    candidates(options.runtime, options.caller)
    require_mounts(first.scenario, options.caller.home_in_nodes)
    folder = RunFolder.create(options.caller.path(options.out or _new_path(options.caller))).path
    (folder / "repro").mkdir()
    space = Space(first.scenario)
    seed = secrets.randbelow(1_000_000) if options.seed is None else options.seed
    runner = LabRunner(
        lab,
        space,
        RunOptions(caller=options.caller, runtime=options.runtime, seed=seed),
        folder / "runs",
        options.budget_s,
        options.starts_warm,
        listener or Listener(),
    )
    scope = Scope(options.harsh, can_skew_clocks=find_faketime() is not None)
    outcome = Search(space, runner, scope, options.stops_at_first, lambda each: write_repro(space, each, folder)).run()
    outcome.runs, outcome.seconds = runner.runs, runner.seconds
    if other_cells:
        outcome.not_covered.append(("the matrix's other cells", f"a hunt starts from the first, {first.name}"))
    for failure in outcome.failures:
        if failure.file is None:
            write_repro(space, failure, folder)
    write_record(outcome, folder, seed)
    return outcome, folder


def _new_path(caller: Caller) -> Path:
    run = new_run_path(caller)
    return run.parent.with_name("hunts") / run.name

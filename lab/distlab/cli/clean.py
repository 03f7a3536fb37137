"""`distlab clean`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from distlab.base.caller import Caller
from distlab.base.errors import LabError, ScenarioError
from distlab.base.words import counted
from distlab.cli.options import RuntimeOption
from distlab.cli.publishing import say, warn
from distlab.cli.stored import recent_runs
from distlab.runtimes.registry import make_runtime, to_look_at
from distlab.runtimes.scratch import dead_folders, is_alive, remove_tree
from distlab.scenario.model.parts import Seconds
from distlab.scenario.model.problems import Problem


def clean_command(
    runs: Annotated[bool, typer.Option("--runs", help="Also remove the run folders in .distlab/runs.")] = False,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Remove only run folders older than this, such as 7d or 12h.")
    ] = None,
    keep_last: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Remove the run folders but for the newest N.")
    ] = None,
    runtime: RuntimeOption = None,
) -> None:
    """Remove what your dead runs and --keep-warm left behind, and old run folders on request.

    Runs that are going on, and other users' runs, are never touched.
    """
    age_s = _seconds(older_than) if older_than is not None else 0
    caller, removed, problems = Caller.now(), [], []
    for name in to_look_at(runtime, caller):
        try:
            engine = make_runtime(name, caller)
        except LabError as error:
            say(f"not looked at: {name}: {error}")
            continue
        try:
            if engine.announcement:
                say(engine.announcement)
            removed += engine.remove_leftovers() + engine.end_kept()
        except LabError as error:
            problems.append(f"{name}: {error}")
        finally:
            engine.close()
    folders = [("disks", path) for path in dead_folders(caller)]
    if runs or older_than is not None or keep_last is not None:
        folders += [("run folder", path) for path in recent_runs()[keep_last or 0 :] if _is_past(path, age_s)]
    for kind, path in folders:
        remove_tree(path)
        if path.exists():
            problems.append(f"could not remove all of {path}")
        else:
            removed.append(f"{kind} {path}")
    for each in removed:
        say(f"removed {each}")
    for problem in problems:
        warn(problem)
    say(f"{counted(len(removed), 'thing')} removed" if removed or problems else "nothing to remove")
    raise typer.Exit(3 if problems else 0)


def _is_past(run: Path, age_s: float) -> bool:
    return not is_alive(run) and time.time() - run.stat().st_mtime >= age_s


def _seconds(text: str) -> float:
    try:
        return float(TypeAdapter(Seconds).validate_python(text))
    except (ValidationError, Problem):
        raise ScenarioError(f"--older-than: expected a time such as 7d, 12h or 30m, not {text!r}") from None

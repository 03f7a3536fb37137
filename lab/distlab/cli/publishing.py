"""A result, told to whoever listens: the terminal, a JUnit file and GitHub."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from distlab.base.errors import LabError, ScenarioError
from distlab.cli.stored import command_on, shown
from distlab.history.result import EXIT_STATUS, Result
from distlab.report.text import for_log
from distlab.report.verdict import print_verdict

if TYPE_CHECKING:
    from rich.console import Console


def say(text: str) -> None:
    print(for_log(text), flush=True)


def warn(text: str) -> None:
    print(for_log(f"distlab: {text}"), file=sys.stderr, flush=True)


def exit_status(result: Result) -> int:
    return 130 if result.interrupted else EXIT_STATUS[result.verdict]


def show_verdict(result: Result, console: Console | None) -> None:
    brief = result.model_copy(update={"folder": result.folder and shown(result.folder)})
    print_verdict(brief, console, reproduce=reproducer(result))


def say_how_it_is_kept(pids: list[int], seconds: float, runtime: str | None) -> None:
    if pids:
        unit, size = ("s", 1) if seconds % 60 else ("min", 60) if seconds % 3600 else ("h", 3600)
        say(f"kept warm  by process {pids[0]}, until idle for {seconds / size:g} {unit}; `distlab clean` ends it")
    elif runtime in ("docker", "kubernetes"):
        warn(f"nothing is kept warm: on {runtime.title()} the interpreters live in the nodes; use --runtime namespaces")


def reproducer(result: Result) -> str | None:
    """The command that runs the first failure again."""
    failed = next((run for run in result.cells or [result] if run.verdict == "fail"), None)
    return command_on("replay", failed.folder) if failed and failed.folder else None


def prepare_junit(file: Path | None) -> None:
    """Refuses a path that cannot be written before the run, and not after it."""
    if file is None:
        return
    folder = next(each for each in file.absolute().parents if os.path.exists(each))
    if os.path.isdir(file) or not folder.is_dir() or not os.access(file if file.exists() else folder, os.W_OK):
        raise ScenarioError(f"--junit: cannot write a file at {file}")


def tell_ci(result: Result, name: str, project: str, junit: Path | None, *, github: bool = True) -> None:
    is_github = github and os.environ.get("GITHUB_ACTIONS") == "true"
    summary = os.environ.get("GITHUB_STEP_SUMMARY") if github else None
    if not (junit or is_github or summary):
        return
    from distlab.report.ci import annotations, job_summary, junit_xml

    if is_github:
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".")
        for command in annotations(result, Path(project), workspace):
            print(command, flush=True)
    if summary:
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(job_summary({name: result}, reproducer))
        except OSError as error:
            warn(f"the job summary could not be written to {summary}: {error.strerror}")
    if junit:
        try:
            junit.parent.mkdir(parents=True, exist_ok=True)
            junit.write_text(junit_xml({name: result}, reproducer), encoding="utf-8")
        except OSError as error:
            problem = f"--junit: cannot write {junit}: {error.strerror}"
            if result.verdict == "pass":
                raise LabError(problem) from None
            warn(problem)

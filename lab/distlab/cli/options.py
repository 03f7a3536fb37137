"""The options that describe a scenario, shared by every command that takes one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from distlab.base.errors import ScenarioError
from distlab.base.words import one_of
from distlab.cli import commas, completion
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.durations import seconds_above_zero
from distlab.scenario.model.registry import LAUNCHERS
from distlab.scenario.model.scenario import Scenario

RuntimeOption = Annotated[
    str | None,
    typer.Option(
        "--runtime",
        metavar="NAME",
        help="auto, docker, namespaces or kubernetes; also DISTLAB_RUNTIME.",
        autocompletion=completion.runtimes,
    ),
]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="Fixes the lab's own choices. [default: random]")]
CellOption = Annotated[str | None, typer.Option(metavar="NAME", help="One cell of the matrix, by name or number.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder, new or empty. [default: .distlab/runs/ID]")
]
JunitOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the result as JUnit XML.")]
RepeatOption = Annotated[
    int, typer.Option(metavar="N", min=1, max=10_000, help="Run N times, and say how often it fails.")
]
ParallelOption = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", metavar="N", min=1, help="Run up to N cells or repeats at once, as cores and memory allow."
    ),
]
NoWatchOption = Annotated[
    bool, typer.Option("--no-watch", help="Lets gdb and strace attach. Files and ports are then unknown.")
]
KeepOption = Annotated[bool, typer.Option("--keep", help="Hold a cluster that did not pass, for `distlab shell`.")]
KeepWarmOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Start warm, and keep the interpreters for later commands until idle so long."),
]
VerboseOption = Annotated[bool, typer.Option("--verbose", "-v", help="Show all of the ranks' output.")]
RunArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[RUN]", help="A run folder. [default: the newest in .distlab/runs]", autocompletion=completion.runs
    ),
]

# name: (type, metavar, help)
_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "nodes": (int, "N", "How many nodes. [default: 2]"),
    "ranks_per_node": (int, "N", "How many ranks on each. [default: 1]"),
    "launcher": (str, "NAME", f"{one_of(LAUNCHERS)}."),
    "shared": (list[str], "FOLDER", "A folder on one disk for all nodes."),
    "private": (list[str], "FOLDER", "An empty, writable folder on each node."),
    "mount": (list[str], "PATH", "One of your folders or files, copy-on-write, at the same path."),
    "hide": (list[str], "PATTERN", "Project files that no node sees."),
    "condition": (list[str], "NAME", "Something true of real clusters, such as port-thief."),
    "rank_zero_only": (list[str], "PATTERN", "Files that rank 0 must write, and no other rank may."),
    "env": (list[str], "NAME[=VALUE]", "A variable for the job. A bare name passes yours on, unstored."),
    "pass_env": (list[str], "NAME", "One of your variables. Its value is never stored."),
    "accept": (list[str], "KIND[:GLOB]", "Turn matching findings into notes."),
    "gpus": (str, "WHICH", "auto, none, simulated, or a count per node."),
    "image": (str, "NAME", "Run the nodes in this Docker image."),
    "build": (str, "DOCKERFILE", "Run the nodes in the image that this builds."),
    "until": (str, "REGEX", "Stop the job when it prints this, and judge what happened so far."),
    "until_step": (int, "N", "Stop the job just after optimizer step N, and judge what happened so far."),
    "warm": (bool, None, "Fork the ranks from an interpreter that has imported torch."),
    "independent": (bool, None, "The ranks are not meant to connect to each other."),
    "replicas": (bool, None, "The same as --check replicas."),
    "check": (list[str], "NAME", "Ask for a check: the run is unknown if it cannot be made."),
    "skip": (list[str], "NAME", "Turn a check off, such as data or replicas."),
    "resume_command": (str, "COMMAND", "Asks for the check resume, and gives the command that resumes the job."),
    "timeout": (str, "TIME", "The limit for the run, such as 90 or 10m. [default: 600]"),
    "hang_after": (str, "TIME", "How long all ranks must wait before it is a hang. [default: 20]"),
    "set": (list[str], "KEY=VALUE", "Any other key of the scenario, by its dotted path."),
}
_COMPLETIONS = {
    "launcher": completion.launchers,
    "condition": completion.conditions,
    "accept": completion.kinds,
    "check": completion.checks,
    "skip": completion.checks,
}
_SOURCE_HELP = "A file, a folder that holds scenario.yaml, or a bundled name such as ddp."


@dataclass(frozen=True)
class Request:
    """A scenario as the command line describes it, before it is loaded."""

    source: str | None
    options: dict[str, Any]
    command: list[str]
    reruns: bool = False
    """It is under `distlab watch`."""

    @property
    def is_a_command(self) -> bool:
        return self.source is None and bool(self.command)

    @property
    def scenario_name(self) -> str | None:
        """With neither a scenario nor a command, it is the current folder's scenario.yaml."""
        return "." if self.source is None and not self.command and Path("scenario.yaml").is_file() else self.source

    def preview(self, **more: Any) -> Scenario:
        return load_scenario(
            self.scenario_name, Overrides.from_options(command=self.command or None, **self.options | more)
        )

    def load(self, **more: Any) -> Scenario:
        """The same, with a warning about any path that looks like a list."""
        scenario = self.preview(**more)
        commas.question_paths(self.options, scenario.project)
        return scenario


def keep_warm_seconds(typed: str | None, is_told_cold: bool) -> float | None:
    if typed is not None and is_told_cold:
        raise ScenarioError("--keep-warm needs a warm start, so it cannot go with --cold, --no-watch or `warm: false`")
    return None if typed is None else seconds_above_zero("--keep-warm", typed)


def takes_scenario(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the SCENARIO argument, the options above and `-- COMMAND`, as its `scenario`.

    A command that has a parameter `request` instead gets them as they were typed.
    """

    def parameter(name: str, annotation: Any) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    added = [
        parameter("context", typer.Context),
        parameter(
            "source",
            Annotated[
                str | None,
                typer.Argument(
                    metavar="[SCENARIO] [-- COMMAND...]", help=_SOURCE_HELP, autocompletion=completion.scenarios
                ),
            ],
        ),
    ]
    for name, (kind, metavar, text) in _OPTIONS.items():
        flag = f"--{name.replace('_', '-')}"
        option = typer.Option(
            f"{flag}/--cold" if name == "warm" else flag,
            metavar=metavar,
            help=text,
            autocompletion=_COMPLETIONS.get(name),
        )
        added.append(parameter(name, Annotated[kind | None, option]))
    wanted = inspect.signature(command, eval_str=True).parameters
    own = [each for each in wanted.values() if each.name not in ("scenario", "request")]

    @functools.wraps(command)
    def with_scenario(context: typer.Context, source: str | None, **given: Any) -> None:
        options = {name: value for name in _OPTIONS if (value := given.pop(name)) not in (None, [])}
        commas.question_names(options)
        reruns = context.parent is not None and context.parent.info_name == "watch"
        request = Request(source, options, context.obj or [], reruns)
        command(**given, **({"request": request} if "request" in wanted else {"scenario": request.load()}))

    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own] + added
    with_scenario.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_scenario.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_scenario

"""The options that describe a scenario, shared by every command that takes one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from distlab.scenario.loading import load_scenario
from distlab.scenario.model import Scenario
from distlab.scenario.overrides import Overrides

RuntimeOption = Annotated[
    str | None,
    typer.Option("--runtime", metavar="NAME", help="auto, docker or namespaces; also DISTLAB_RUNTIME."),
]

# name: (type, metavar, help)
_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "nodes": (int, "N", "How many nodes. [default: 2]"),
    "ranks_per_node": (int, "N", "How many ranks on each. [default: 1]"),
    "launcher": (str, "NAME", "torchrun, env, per-node, slurm, sbatch, ray or hivemind."),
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
    "warm": (bool, None, "Fork the ranks from an interpreter that has imported torch."),
    "independent": (bool, None, "The ranks are not meant to connect to each other."),
    "replicas": (bool, None, "Check that DDP's replicas stay equal."),
    "timeout": (str, "TIME", "The limit for the run, such as 90 or 10m. [default: 600]"),
    "hang_after": (str, "TIME", "How long all ranks must wait before it is a hang. [default: 20]"),
    "set": (list[str], "KEY=VALUE", "Any other key of the scenario, by its dotted path."),
}
_SOURCE_HELP = "A file, a folder that holds scenario.yaml, or a bundled name such as ddp."


def takes_scenario(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the SCENARIO argument, the options above and `-- COMMAND`, as its `scenario`."""

    def parameter(name: str, annotation: Any) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    added = [
        parameter("context", typer.Context),
        parameter(
            "source",
            Annotated[str | None, typer.Argument(metavar="[SCENARIO] [-- COMMAND...]", help=_SOURCE_HELP)],
        ),
    ]
    for name, (kind, metavar, text) in _OPTIONS.items():
        flag = f"--{name.replace('_', '-')}"
        option = typer.Option(f"{flag}/--cold" if name == "warm" else flag, metavar=metavar, help=text)
        added.append(parameter(name, Annotated[kind | None, option]))
    own = [each for each in inspect.signature(command, eval_str=True).parameters.values() if each.name != "scenario"]

    @functools.wraps(command)
    def with_scenario(context: typer.Context, source: str | None, **given: Any) -> None:
        options = {name: value for name in _OPTIONS if (value := given.pop(name)) not in (None, [])}
        scenario: Scenario = load_scenario(source, Overrides.from_options(command=context.obj or None, **options))
        command(scenario=scenario, **given)

    parameters = added + [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]
    with_scenario.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_scenario.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_scenario

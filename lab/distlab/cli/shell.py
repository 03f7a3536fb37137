"""`distlab shell`."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.cli.options import CellOption, Request, RuntimeOption, SeedOption, takes_scenario
from distlab.cli.stored import find_run, shown
from distlab.history.folder import RunFolder
from distlab.scenario.loading.loader import load_scenario, load_stored
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.matrix import cells, select_cell
from distlab.scenario.model.scenario import Scenario

if TYPE_CHECKING:
    from distlab.interactive.listing import Listing


@takes_scenario
def shell_command(
    request: Request,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Such as node1, or 1. [default: node0]")] = None,
    new: Annotated[bool, typer.Option("--new", help="Make a new cluster even if there is one to enter.")] = False,
    runtime: RuntimeOption = None,
    seed: SeedOption = None,
    cell: CellOption = None,
) -> None:
    """Open a terminal on a node, or run a COMMAND there.

    A run folder in place of SCENARIO enters that run's cluster, while it runs or is held by `run --keep`. With
    neither, it is the newest cluster that was started from this folder. Where there is none to enter, a new one is
    made, with no job in it, for as long as the shell lasts. The exit status is the shell's.
    """
    from distlab.cli.publishing import warn
    from distlab.interactive.listing import digest_of, live_clusters
    from distlab.interactive.shell_client import enter

    source, clusters = request.source, [] if new else live_clusters(Caller.now())
    if source and not node and re.fullmatch(r"node\d+", source) and not os.path.exists(source):
        source, node = None, source
    run = find_run(Path(source)).folder if source and RunFolder(Path(source)).exists else None
    is_plain = not (request.options or runtime or cell or seed is not None)
    found = None
    if is_plain and run:
        found = next((each for each in clusters if Path(each.run_folder or "/").is_relative_to(run)), None)
    elif is_plain and not source:
        found = next((each for each in clusters if each.started_in == os.getcwd()), None)
    if found is None:
        scenario = _scenario(dataclasses.replace(request, source=source), run, cell)
        idle = [each for each in clusters if each.scenario_digest and not (runtime or seed is not None)]
        found = next((each for each in idle if each.scenario_digest == digest_of(scenario)), None)
        if found is None:
            chosen = _choose_node(node, scenario.cluster.node_names, "node0")
            if run and not new:
                warn(f"this is a new cluster, with none of that run's files; they are in {shown(run / 'files')}")
            raise typer.Exit(_enter_new_cluster(scenario, runtime, seed, chosen, request.command))
    chosen = _choose_node(node, found.nodes, found.usual_node)
    _greet(
        found, chosen, request.command, f"the run {shown(found.run_folder)}" if found.run_folder else "another shell"
    )
    raise typer.Exit(enter(found, chosen, request.command))


def _scenario(request: Request, run: Path | None, cell: str | None) -> Scenario:
    if run:
        scenario = load_scenario(load_stored(run), Overrides.from_options(**request.options))
    else:
        has_file = request.source is not None or os.path.isfile("scenario.yaml")
        # A scenario needs a job, though none is started.
        scenario = dataclasses.replace(request, command=[] if has_file else ["sh"]).load()
    return select_cell(cells(scenario), cell or 0).scenario


def _choose_node(typed: str | None, nodes: list[str], usual: str) -> str:
    name = usual if typed is None else f"node{typed}" if typed.isdecimal() else typed
    if name not in nodes:
        has = f"{nodes[0]} to {nodes[-1]}" if len(nodes) > 1 else f"only {nodes[0]}"
        raise ScenarioError(f"--node: there is no {name}; the cluster has {has}")
    return name


def _greet(listing: Listing, node: str, command: list[str], owner: str | None) -> None:
    from distlab.cli.publishing import warn

    if command or not os.isatty(0):
        return
    if owner is None:
        warn(f"this is {node} of a new cluster, which goes when this shell ends. Your own files do not change.")
    else:
        paused = "" if listing.scenario_digest else " Its time limits are paused while this shell is open."
        warn(f"this is {node} in the cluster of {owner}.{paused}")


def _enter_new_cluster(scenario: Scenario, runtime: str | None, seed: int | None, node: str, command: list[str]) -> int:
    from distlab.interactive.sessions import Sessions
    from distlab.interactive.shell_client import enter
    from distlab.lab.options import RunOptions
    from distlab.lab.runner import Runner

    options = RunOptions(runtime=runtime, seed=seed, watched=False)
    sessions = Sessions(options.progress)
    with Runner() as lab, lab.idle_cluster(scenario, options) as stage, sessions.attend(stage, None):
        server = sessions.server_of(stage)
        with server.serving_idle():
            _greet(server.listing, node, command, None)
            return enter(server.listing, node, command)

"""What `run` and `replay` share: the live view, the debugger and shells, and holding a failed cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

from distlab.base.errors import LabError, ScenarioError
from distlab.cli.publishing import say, show_verdict, warn
from distlab.cli.stored import command_on
from distlab.execution.live_run import LiveRun
from distlab.history.result import Result
from distlab.interactive import terminal
from distlab.interactive.sessions import Sessions
from distlab.interactive.shell_server import ShellServer
from distlab.lab.debug_log import is_debugging
from distlab.lab.options import Interrupted, RunOptions
from distlab.lab.runner import Runner
from distlab.report.terminal.plain import PlainProgress
from distlab.report.terminal.progress import make_progress, open_console


def run_in_view(
    start: Callable[[Runner, RunOptions], Result], options: RunOptions, *, keep: bool, verbose: bool
) -> Result:
    """Shows the progress of `start`, and then its verdict."""
    if keep and (options.at_once or 1) > 1:
        raise ScenarioError("--keep holds one cluster and starts no more runs, so it cannot go with -j")
    console, held = open_console(), []
    # A live table and a log cannot share the terminal.
    progress = PlainProgress(console, verbose=verbose) if is_debugging() else make_progress(console, verbose=verbose)
    sessions = Sessions(progress)

    def hold(live: LiveRun, result: Result) -> None:
        progress.__exit__()
        show_verdict(result, console)
        held.append(result)
        try:
            _hold(sessions.server_of(live), result)
        except LabError as error:
            warn(str(error))

    options = dataclasses.replace(options, progress=progress, attend=sessions.attend, hold=hold if keep else None)
    try:
        with Runner() as lab, progress:
            result = start(lab, dataclasses.replace(options, at_once=None) if keep else options)
    except Interrupted as interruption:
        result = interruption.result
    if not any(result is each for each in held):
        show_verdict(result, console)
    return result


def _hold(server: ShellServer, result: Result) -> None:
    from distlab.interactive.shell_client import enter

    node = next((node for finding in result.findings for node in finding.nodes), server.listing.nodes[0])
    command = command_on("shell", Path(result.folder or ""), "--node", node)
    with contextlib.suppress(KeyboardInterrupt), server.serving_idle(node):
        say("")
        say("The cluster is held, with its disks as the job left them. From another terminal:")
        say(f"  {command}")
        here = f"Enter opens a shell on {node} here. " if terminal.has_terminal() else ""
        say(f"{here}Ctrl-C removes the cluster.")
        while not server.trouble:
            if not terminal.has_terminal():
                time.sleep(0.2)
            elif (keys := terminal.typed(0.2)) is None:
                return
            elif keys:
                enter(server.listing, node, [])
                say(f"The cluster is still held. {here}Ctrl-C removes it.")
        raise server.trouble

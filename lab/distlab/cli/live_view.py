"""What `run` and `replay` share: the live view, the debugger and shells, and holding a failed cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

from distlab.base.errors import LabError, ScenarioError
from distlab.cli.publishing import say, say_how_it_is_kept, show_verdict, warn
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


class Viewer:
    """Shows the progress of one run."""

    def __init__(self, *, verbose: bool) -> None:
        self.console = console = open_console()
        # A live table and a log cannot share the terminal.
        is_plain = is_debugging()
        self.progress = PlainProgress(console, verbose=verbose) if is_plain else make_progress(console, verbose=verbose)
        self.sessions = Sessions(self.progress)

    def run(self, start: Callable[[RunOptions], Result], options: RunOptions) -> Result:
        try:
            with self.progress:
                return start(dataclasses.replace(options, progress=self.progress, attend=self.sessions.attend))
        except Interrupted as interruption:
            return interruption.result


def run_in_view(
    start: Callable[[Runner, RunOptions], Result],
    options: RunOptions,
    *,
    keep: bool,
    verbose: bool,
    keep_warm_s: float | None = None,
) -> Result:
    """Shows the progress of `start`, and then its verdict."""
    if keep and (options.at_once or 1) > 1:
        raise ScenarioError("--keep holds one cluster and starts no more runs, so it cannot go with -j")
    viewer, held = Viewer(verbose=verbose), []

    def hold(live: LiveRun, result: Result) -> None:
        viewer.progress.__exit__()
        show_verdict(result, viewer.console)
        held.append(result)
        try:
            _hold(viewer.sessions.server_of(live), result)
        except LabError as error:
            warn(str(error))

    if keep:
        options = dataclasses.replace(options, hold=hold, at_once=None)
    with Runner(keep_warm_s) as lab:
        result = viewer.run(lambda each: start(lab, each), options)
        if not any(result is each for each in held):
            show_verdict(result, viewer.console)
        if keep_warm_s:
            say_how_it_is_kept(lab.kept_by, keep_warm_s, result.runtime)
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

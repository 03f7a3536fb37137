"""Lets people into the clusters of one command, and stops each run's clock while they are there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from distlab.base.errors import LabError
from distlab.execution.live_run import LiveRun
from distlab.history.progress import Progress
from distlab.interactive.debugging import Debugging
from distlab.interactive.shell_server import ShellServer


class Sessions:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._servers: dict[LiveRun, ShellServer | Exception] = {}

    @contextlib.contextmanager
    def attend(self, live: LiveRun, run_folder: Path | None) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            debugging = Debugging(live, self._progress)
            undo.callback(debugging.close)
            try:
                server = self._servers[live] = ShellServer(live, run_folder, undo)
            except (OSError, LabError) as error:
                # The run does not need shells. Whoever does is told why there are none.
                server, self._servers[live] = None, error
            undo.callback(self._servers.pop, live)

            def pause_for_visitors() -> None:
                live.context.is_paused = debugging.is_busy or (server is not None and server.is_busy)
                if all(job.state == "over" for job in live.jobs.values()):
                    debugging.close()

            live.on_tick.append(pause_for_visitors)
            yield

    def server_of(self, live: LiveRun) -> ShellServer:
        server = self._servers[live]
        if isinstance(server, Exception):
            raise LabError(f"cannot open a shell: {server}; set DISTLAB_STATE_DIR to a folder with a short path")
        return server

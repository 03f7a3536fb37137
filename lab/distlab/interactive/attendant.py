"""Lets people into the clusters of one command, and stops each run's clock while they are there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from distlab.errors import LabError
from distlab.interactive.debugging import Debugging
from distlab.interactive.shell_server import ShellServer
from distlab.jobs.stage import Stage
from distlab.report.progress_base import Progress


class Attendant:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._servers: dict[Stage, ShellServer | Exception] = {}

    @contextlib.contextmanager
    def attend(self, stage: Stage, run_folder: Path | None) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            debugging = Debugging(stage, self._progress)
            undo.callback(debugging.close)
            try:
                server = self._servers[stage] = ShellServer(stage, run_folder, undo)
            except (OSError, LabError) as error:
                # The run does not need shells. Whoever does is told why there are none.
                server, self._servers[stage] = None, error
            undo.callback(self._servers.pop, stage)

            def pause_for_visitors() -> None:
                stage.is_paused = debugging.is_busy or (server is not None and server.is_busy)
                if all(job.state == "over" for job in stage.jobs.values()):
                    debugging.close()

            stage.on_tick.append(pause_for_visitors)
            yield

    def server_of(self, stage: Stage) -> ShellServer:
        server = self._servers[stage]
        if isinstance(server, Exception):
            raise LabError(f"cannot open a shell: {server}; set DISTLAB_STATE_DIR to a folder with a short path")
        return server

"""How to run a scenario, as opposed to what to run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from distlab.base.caller import Caller
from distlab.execution.live_run import LiveRun
from distlab.history.progress import Progress
from distlab.history.result import Result


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    caller: Caller = field(default_factory=Caller.now)
    runtime: str | None = None
    """None means DISTLAB_RUNTIME, or else `auto`."""
    seed: int | None = None
    out: Path | None = None
    watched: bool = True
    progress: Progress = field(default_factory=Progress)
    writes_report: bool = True
    reuses_cluster: bool = False
    """Allows a warm Docker cluster that an earlier run has used, once that run is undone."""
    stays_warm: bool = False
    """The warm interpreters will serve later runs, so what this run teaches them is worth waiting for."""
    stop: threading.Event | None = None
    """Once it is set, the run ends as interrupted. The run may set it too."""
    before_jobs: Callable[[LiveRun], None] | None = None
    after_jobs: Callable[[LiveRun], None] | None = None
    """Called while the cluster is still up, with all of its evidence recorded."""
    cell: str | None = None
    """The name or number of the one cell to run."""
    repeat: int = 1
    at_once: int | None = None
    """Runs up to so many cells or repeats side by side, each as the machine has room for it."""
    attend: Callable[[LiveRun, Path | None], contextlib.AbstractContextManager[object]] | None = None
    """Entered with each cluster and its run folder before the jobs start, and left just before the cluster goes."""
    hold: Callable[[LiveRun, Result], None] | None = None
    """Called for the first run that does not pass, with its folder complete and its cluster still up."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised again once the cluster is gone and the run folder is complete."""

    def __init__(self, result: Result) -> None:
        self.result = result

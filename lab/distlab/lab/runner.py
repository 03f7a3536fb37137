"""Runs scenarios: one run, or a batch of cells and repeats, each in a run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.cluster.disks import require_mounts
from distlab.cluster.pool import ClusterPool
from distlab.execution.live_run import LiveRun
from distlab.history.folder import RunFolder
from distlab.history.progress import Progress
from distlab.history.result import Result
from distlab.lab.admission import admit
from distlab.lab.batch import Batch, PlannedRun, combine, plan_runs
from distlab.lab.capacity import memory_limit, rank_limit
from distlab.lab.debug_log import debug_log_in
from distlab.lab.options import Interrupted, RunOptions
from distlab.lab.single_run import SingleRun, mark_as_unstored
from distlab.runtimes.base import Runtime
from distlab.runtimes.registry import require_settings
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.matrix import cells, select_cell
from distlab.scenario.model.scenario import Scenario


def new_run_path(caller: Caller) -> Path:
    home = caller.path(".distlab").resolve()
    with contextlib.suppress(OSError):
        home.mkdir(exist_ok=True)
        if not (home / ".gitignore").exists():
            (home / ".gitignore").write_text("*\n")
    return home / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


class Runner:
    """Runs scenarios, from any number of threads. Warm interpreters last until it is closed."""

    def __init__(self, keep_warm_s: float | None = None) -> None:
        """With a time, even 0, other labs may use the interpreters too, and those stay so long after the last."""
        self.pool = ClusterPool()
        self._keep_warm_s = keep_warm_s
        self._keeping: Runtime | None = None

    @property
    def kept_by(self) -> list[int]:
        """The processes that keep this lab's interpreters for others, as it asked."""
        return self._keeping.kept_by if self._keeping else []

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.close()

    def run(self, scenario: Scenario, options: RunOptions | None = None) -> Result:
        """Runs a scenario or each cell of its matrix. Raises ScenarioError only before anything starts."""
        options = options or RunOptions()
        chosen = cells(scenario) if options.cell is None else [select_cell(cells(scenario), options.cell)]
        whole = scenario if options.cell is None else chosen[0].scenario
        return self.run_planned(whole, plan_runs(chosen, options.repeat, options.seed), options)

    def run_planned(self, scenario: Scenario, planned: list[PlannedRun], options: RunOptions) -> Result:
        """Runs exactly these, with their own seeds, and stores them as runs of `scenario`."""
        _require_usable(planned, options)
        if self._keep_warm_s is not None and sys.platform == "linux":
            self._keeping = self.pool.runtime("namespaces", options.caller)
            self._keeping.keep_warm(self._keep_warm_s)
            options = dataclasses.replace(options, stays_warm=True)
        with _new_folder(options) as folder, _marked_as_in_use(folder), debug_log_in(folder):
            if len(planned) > 1 or scenario.matrix:
                return self._run_batch(scenario, planned, options, folder)
            options = dataclasses.replace(options, seed=planned[0].seed)
            with (
                admit(scenario, options.caller, options.runtime, options.progress.stage)
                if options.at_once
                else contextlib.nullcontext()
            ):
                return self._run_one(planned[0], options, folder, folder.path, options.stop)

    def _run_one(
        self,
        planned: PlannedRun,
        options: RunOptions,
        folder: RunFolder,
        top: Path,
        stop: threading.Event | None = None,
    ) -> Result:
        if planned.scenario.audit:
            from distlab.lab.audit.run import run_audit

            return run_audit(self.pool, planned.scenario, options, folder, top, stop, planned.name or None)
        return SingleRun(self.pool, planned.scenario, options, folder, top, stop).to_result(planned.name or None)

    def _run_batch(
        self, scenario: Scenario, planned: list[PlannedRun], options: RunOptions, folder: RunFolder
    ) -> Result:
        def perform(each: PlannedRun, progress: Progress) -> Result:
            own = dataclasses.replace(options, seed=each.seed, progress=progress)
            own_folder = RunFolder.create(folder.cells / each.name)
            try:
                return self._run_one(each, own, own_folder, folder.path, batch.stop)
            except Interrupted as interruption:
                return interruption.result

        folder.scenario_file.write_text(dump_scenario(scenario), encoding="utf-8")
        batch, was_interrupted, began = Batch(planned, options), False, time.monotonic()
        try:
            batch.run(perform, options.at_once)
        except KeyboardInterrupt:
            was_interrupted = True
        from distlab.report.html.writer import write_matrix_report

        result = combine(batch.results, len(planned))
        result.folder, result.interrupted = str(folder.path), was_interrupted or result.interrupted
        if options.at_once:
            result.seconds = round(time.monotonic() - began, 3)
        try:
            folder.write_result(result)
            write_matrix_report(folder, result)
        except OSError as error:
            mark_as_unstored(result, error)
        if result.interrupted:
            raise Interrupted(result)
        return result

    @contextlib.contextmanager
    def idle_cluster(self, scenario: Scenario, options: RunOptions) -> Iterator[LiveRun]:
        """The scenario's cluster with no job started and nothing kept. Raises LabError if it cannot be made."""
        planned = plan_runs(cells(scenario)[:1], 1, options.seed)
        _require_usable(planned, options)
        cold = planned[0].scenario.model_copy(update={"warm": False})
        options = dataclasses.replace(options, seed=planned[0].seed)
        with (
            tempfile.TemporaryDirectory(prefix="distlab-") as path,
            SingleRun(self.pool, cold, options, RunFolder(Path(path)), Path(path)).idle() as live,
        ):
            yield live


def _require_usable(planned: list[PlannedRun], options: RunOptions) -> None:
    require_settings(options.runtime, options.caller)
    # These two refuse a bad value of their variables.
    memory_limit(planned[0].scenario, options.caller)
    rank_limit(options.caller)
    for each in planned:
        require_mounts(each.scenario, options.caller.home_in_nodes)


@contextlib.contextmanager
def _new_folder(options: RunOptions) -> Iterator[RunFolder]:
    """A run that ends before it has recorded anything leaves the place as it was, to be named again."""
    path = options.caller.path(options.out or new_run_path(options.caller))
    was_there, was_empty = os.path.exists(path), not any(path.glob("*"))
    try:
        yield RunFolder.create(path)
    except BaseException as error:
        histories = [*path.glob("history.jsonl"), *path.glob("cells/*/history.jsonl")] if was_empty else []
        if was_empty and not isinstance(error, Interrupted) and not any(each.stat().st_size for each in histories):
            _clear(path, keeps_folder=was_there)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise LabError(f"the run folder {path} could not be written: {error.strerror}") from None
        raise


def _clear(path: Path, keeps_folder: bool) -> None:
    folder = RunFolder(path)
    with contextlib.suppress(OSError):
        for own in (folder.logs, folder.cells):
            shutil.rmtree(own, ignore_errors=True)
        for own in (folder.scenario_file, folder.history_file, folder.debug_log):
            own.unlink(missing_ok=True)
        if not keeps_folder:
            path.rmdir()


@contextlib.contextmanager
def _marked_as_in_use(folder: RunFolder) -> Iterator[None]:
    """The lock keeps `distlab clean` away. A disk that cannot lock folders does without."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            undo.callback(os.close, fd := os.open(folder.path, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield

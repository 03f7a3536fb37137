"""The one place that joins the parts: scenario, cluster, jobs, history, checks, report."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import secrets
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from distlab.base.errors import LabError
from distlab.checks.judging import judge
from distlab.cluster.cluster import LiveCluster
from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.disks import callers_home, require_mounts
from distlab.cluster.gpus import Gpus
from distlab.cluster.node_settings import dead_addresses
from distlab.cluster.pool import ClusterPool
from distlab.cluster.project_scan import scan_project
from distlab.execution.collecting import collect_files, collect_reads, note_unmounted_paths
from distlab.execution.live_run import LiveRun
from distlab.execution.recorder import Recorder
from distlab.execution.secrets import Secrets
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.progress import Progress
from distlab.history.result import Result, worst
from distlab.lab.admission import admit, require_memory
from distlab.lab.batch import Batch, PlannedRun, combine, plan_runs
from distlab.lab.capacity import memory_limit, rank_limit
from distlab.protocol.events import LabTrouble, Reading, Remark, RunStarted
from distlab.runtimes.registry import candidates
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.matrix import cells, select_cell
from distlab.scenario.model.scenario import Scenario


@dataclass(frozen=True)
class RunOptions:
    """How to run a scenario, as opposed to what to run."""

    runtime: str | None = None
    """None means DISTLAB_RUNTIME, or else `auto`."""
    seed: int | None = None
    out: Path | None = None
    watched: bool = True
    progress: Progress = field(default_factory=Progress)
    writes_report: bool = True
    reuses_cluster: bool = False
    """Allows a warm Docker cluster that an earlier run has used, once that run is undone."""
    before_jobs: Callable[[LiveRun], None] | None = None
    after_jobs: Callable[[LiveRun], None] | None = None
    """Called while the cluster is still up, with all but the single-process readings recorded."""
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


def new_run_path() -> Path:
    home = Path(".distlab").resolve()
    with contextlib.suppress(OSError):
        home.mkdir(exist_ok=True)
        if not (home / ".gitignore").exists():
            (home / ".gitignore").write_text("*\n")
    return home / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


class Lab:
    """Runs scenarios, from any number of threads. Warm interpreters last until it is closed."""

    def __init__(self) -> None:
        self.pool = ClusterPool()

    def __enter__(self) -> Lab:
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
        folder = RunFolder.create(options.out or new_run_path())
        with _marked_as_in_use(folder):
            if len(planned) > 1 or scenario.matrix:
                return self._run_batch(scenario, planned, options, folder)
            options = dataclasses.replace(options, seed=planned[0].seed)
            with admit(scenario, options.progress.stage) if options.at_once else contextlib.nullcontext():
                run = _Run(self.pool, planned[0].scenario, options, folder, folder.path)
                return run.to_result(planned[0].name or None)

    def _run_batch(
        self, scenario: Scenario, planned: list[PlannedRun], options: RunOptions, folder: RunFolder
    ) -> Result:
        def perform(each: PlannedRun, progress: Progress) -> Result:
            own = dataclasses.replace(options, seed=each.seed, progress=progress)
            own_folder = RunFolder.create(folder.cells / each.name)
            try:
                return _Run(self.pool, each.scenario, own, own_folder, folder.path, batch.stop).to_result(each.name)
            except Interrupted as interruption:
                return interruption.result

        folder.scenario_file.write_text(dump_scenario(scenario), encoding="utf-8")
        batch, was_interrupted, began = Batch(planned, options.progress), False, time.monotonic()
        try:
            batch.run(perform, options.at_once)
        except KeyboardInterrupt:
            was_interrupted = True
        from distlab.report.html.writer import write_matrix_report

        result = combine(batch.results, len(planned))
        result.folder, result.interrupted = str(folder.path), was_interrupted or result.interrupted
        if options.at_once:
            result.seconds = round(time.monotonic() - began, 3)
        folder.write_result(result)
        write_matrix_report(folder, result)
        if result.interrupted:
            raise Interrupted(result)
        return result

    @contextlib.contextmanager
    def idle_cluster(self, scenario: Scenario, options: RunOptions) -> Iterator[LiveRun]:
        """The scenario's cluster with no job started and nothing kept. Raises LabError if it cannot be made."""
        planned = plan_runs(cells(scenario)[:1], 1, options.seed)
        _require_usable(planned, options)
        cold = planned[0].scenario.model_copy(update={"warm": False})
        with tempfile.TemporaryDirectory(prefix="distlab-") as path, contextlib.ExitStack() as undo:
            options = dataclasses.replace(options, seed=planned[0].seed)
            run = _Run(self.pool, cold, options, RunFolder(Path(path)), Path(path))
            undo.callback(run._recorder.close)
            yield run._start_cluster(undo)


def _require_usable(planned: list[PlannedRun], options: RunOptions) -> None:
    candidates(options.runtime)
    # These two refuse a bad value of their variables.
    memory_limit(planned[0].scenario)
    rank_limit()
    for each in planned:
        require_mounts(each.scenario, callers_home())


@contextlib.contextmanager
def _marked_as_in_use(folder: RunFolder) -> Iterator[None]:
    """The lock keeps `distlab clean` away. A disk that cannot lock folders does without."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            undo.callback(os.close, fd := os.open(folder.path, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield


class _Run:
    def __init__(
        self,
        pool: ClusterPool,
        scenario: Scenario,
        options: RunOptions,
        folder: RunFolder,
        top: Path,
        stop: threading.Event | None = None,
    ) -> None:
        self._stop = stop or threading.Event()
        self._is_reusable = False
        self._held: LiveRun | None = None
        self._pool = pool
        self._scenario = scenario
        self._options = options
        self._folder = folder
        self._top_folder = top
        self._recorder = Recorder(folder, Secrets(scenario), options.progress)
        self.history = self._recorder.history

    def to_result(self, cell: str | None = None) -> Result:
        with contextlib.ExitStack() as holding:
            result = self._run_and_store(cell, holding)
            if self._options.hold and self._held and result.verdict != "pass":
                self._stop.set()
                self._options.hold(self._held, result)
        return result

    def _run_and_store(self, cell: str | None, holding: contextlib.ExitStack) -> Result:
        folder, was_interrupted = self._folder, False
        folder.scenario_file.write_text(dump_scenario(self._scenario), encoding="utf-8")
        try:
            self._perform("main", holding if self._options.hold else None)
            self._run_references()
        except KeyboardInterrupt:
            was_interrupted = True
            self._note_trouble("the run was interrupted")
        except LabError as error:
            self._note_trouble(str(error))
        except OSError as error:
            self._note_trouble(f"the lab could not go on: {error}")
        except Exception:
            self._note_trouble(f"the lab crashed; please report this.\n{traceback.format_exc()}")
        try:
            self._recorder.close()
        except OSError as error:
            self.history.add(LabTrouble(reason=f"the run folder could not be written: {error.strerror}"))
        result = judge(self._scenario, self.history)
        result.folder, result.cell, result.interrupted = str(folder.path), cell, was_interrupted
        result.seed, result.seconds = self._options.seed, round(self._recorder.now(), 3)
        self._store(result)
        if was_interrupted:
            raise Interrupted(result)
        return result

    def _note_trouble(self, reason: str) -> None:
        # The history in memory has it even if the disk is full.
        with contextlib.suppress(OSError):
            self._recorder.add(LabTrouble(reason=reason))

    def _store(self, result: Result) -> None:
        try:
            self._folder.write_result(result)
            if self._options.writes_report:
                from distlab.report.html.writer import write_report

                write_report(self._folder, self._scenario, self.history, result)
        except OSError as error:
            run = result.check("run")
            run.verdict, result.verdict = worst([run.verdict, "unknown"]), worst([result.verdict, "unknown"])
            run.reason = run.reason or f"the run folder could not be written: {error.strerror}"

    def _perform(self, run_name: str, holding: contextlib.ExitStack | None = None) -> None:
        """The cluster is gone afterwards, unless `holding` takes that over."""
        scenario, options = self._scenario, self._options
        with contextlib.ExitStack() as undo:
            live = self._start_cluster(undo)
            live.on_tick.append(self._raise_if_stopped)
            if options.attend:
                undo.enter_context(options.attend(live, self._folder.path))
            if options.before_jobs:
                options.before_jobs(live)
            live.run_jobs()
            self._collect(live, run_name)
            if options.after_jobs:
                options.after_jobs(live)
            if holding is not None:
                holding.push(undo.pop_all())
                self._held = live
            else:
                self._is_reusable = options.reuses_cluster and not scenario.checks.metrics and not scenario.faults

    def _raise_if_stopped(self) -> None:
        # Ctrl-C reaches only the main thread.
        if self._stop.is_set():
            raise KeyboardInterrupt

    def _start_cluster(self, undo: contextlib.ExitStack) -> LiveRun:
        scenario, options, recorder = self._scenario, self._options, self._recorder
        if scenario.warm and not options.watched:
            recorder.add(Remark(kind="cold-start", message="started cold: a warm start needs the watcher"))
            scenario = scenario.model_copy(update={"warm": False})
        require_memory(scenario, options.runtime)
        effects = ConditionEffects(scenario, options.seed or 0)
        scan = scan_project(scenario.project)
        options.progress.stage(f"starting {scenario.cluster.nodes} node{'s' * (scenario.cluster.nodes > 1)}")
        run_folders = [*scan.run_folders, str(self._top_folder)]
        cluster, gpus = self._pool.acquire(
            scenario, options.runtime, effects.wiring, run_folders, scan.fingerprint, options.progress.stage
        )
        undo.callback(lambda: self._pool.release(cluster, scan.fingerprint, self._is_reusable))
        recorder.add(self._describe(cluster, gpus, scan.fingerprint))
        if gpus.remark:
            recorder.add(Remark(kind="gpus", message=gpus.remark))
        return LiveRun(scenario, cluster, effects, gpus, recorder)

    def _describe(self, cluster: LiveCluster, gpus: Gpus, fingerprint: str) -> RunStarted:
        plan = cluster.plan
        return RunStarted(
            started_at=datetime.now().astimezone().isoformat(timespec="milliseconds"),
            runtime=cluster.runtime.name,
            seed=self._options.seed or 0,
            project=self._scenario.project,
            home=cluster.blueprint.home,
            addresses=cluster.addresses,
            dead_addresses=dead_addresses(plan, cluster.blueprint.wiring),
            shared=[disk.path for disk in plan.disks if disk.shared],
            private=[disk.path for disk in plan.disks if not disk.shared],
            gpus=gpus.mode,
            warm=plan.templates is not None,
            watched=self._options.watched,
            libraries=list(plan.system.libraries),
            fingerprint=fingerprint,
        )

    def _collect(self, live: LiveRun, run_name: str) -> None:
        scenario, cluster, recorder = self._scenario, live.cluster, self._recorder
        collect_reads(cluster, recorder)
        collect_files(scenario, cluster, recorder, self._folder)
        note_unmounted_paths(cluster, recorder)
        if not scenario.checks.metrics:
            return
        from distlab.readers.gather import gather_readings

        def ask_node(node: str, module: str, request: dict[str, Any]) -> dict[str, Any]:
            environment = live.node_environment(node) | {"DISTLAB_PROBE": "off"}
            command = {"argv": [cluster.plan.system.python, "-m", module], "env": environment, "cwd": "/"}
            reply = cluster.connection.ask(node, "run", json.dumps(request).encode(), **command)
            try:
                return dict(json.loads(reply["out"]))
            except ValueError:
                raise LabError(f"the metric reader on {node} failed: {reply['err'].strip()[-500:]}") from None

        recorder.logs.close()
        for reading in gather_readings(scenario, self.history, recorder.logs.lines, ask_node, run_name):
            recorder.add(reading)

    def _run_references(self) -> None:
        """The one-rank runs that `single_process` compares with."""
        if not self._scenario.checks.metrics or not _has_succeeded(self._scenario, self.history):
            return
        from distlab.readers.reference import reference_runs

        quiet = dataclasses.replace(self._options, progress=Progress(), before_jobs=None, after_jobs=None, attend=None)
        while wanted := reference_runs(self._scenario, self.history):
            for name, scenario in wanted.items():
                self._options.progress.stage("running the job as one process, to compare")
                folder = RunFolder.create(self._folder.path / "references" / name)
                reference = _Run(self._pool, scenario, quiet, folder, self._top_folder, self._stop)
                with contextlib.closing(reference._recorder):
                    reference._perform(name)
                if not _has_succeeded(scenario, reference.history):
                    reason = f"the job failed as one process, so there is nothing to compare with; see {folder.logs}"
                    self._recorder.add(LabTrouble(check="metrics", reason=reason))
                    return
                for reading in reference.history.of(Reading):
                    self._recorder.add(dataclasses.replace(reading))


def _has_succeeded(scenario: Scenario, history: History) -> bool:
    endings = [history.ending(job) for job in scenario.jobs]
    return all(ending and ending.how in ("finished", "until", "stopped") for ending in endings)

"""The life of one run: a cluster, its jobs, their evidence, the variants that checks ask for, and the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from distlab.base.errors import LabError
from distlab.base.words import counted
from distlab.checks import evidence
from distlab.checks.judging import judge
from distlab.checks.planning import ActiveCheck, active_checks, plan_observations, wanted_variants
from distlab.cluster.cluster import LiveCluster
from distlab.cluster.conditions import ConditionEffects
from distlab.cluster.environment import withheld_variables
from distlab.cluster.gpus import Gpus
from distlab.cluster.node_settings import dead_addresses
from distlab.cluster.pool import ClusterPool
from distlab.cluster.project_scan import scan_project
from distlab.execution.collecting import checked_paths, collect_files, collect_memory_kills, collect_reads
from distlab.execution.context import RunContext
from distlab.execution.live_run import LiveRun
from distlab.execution.recorder import Recorder
from distlab.execution.secrets import Secrets
from distlab.history.coverage import recordable
from distlab.history.failed_processes import failed_processes
from distlab.history.folder import RunFolder
from distlab.history.progress import Progress
from distlab.history.result import CheckResult, Result, worst
from distlab.history.runs import Run, Runs
from distlab.lab.admission import require_room
from distlab.lab.budget import Budget, OutOfBudget
from distlab.lab.capacity import MemoryGauge
from distlab.lab.foresight import Foresight
from distlab.lab.options import Interrupted, RunOptions
from distlab.lab.other_runs import Dropped, Making, Order, OtherRuns
from distlab.lab.room import Room
from distlab.protocol.audit import BudgetSpent
from distlab.protocol.codes import ReasonCode
from distlab.protocol.events import LabTrouble, Remark, RunStarted, VariantRun
from distlab.protocol.node_paths import WITHHELD_NAMES
from distlab.protocol.requests import RunHelper, WriteText
from distlab.runtimes.base import System
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.model.scenario import Scenario

_log = logging.getLogger(__name__)


def mark_as_unstored(result: Result, error: OSError) -> None:
    """A run whose record is not whole is no pass."""
    if not any(each.name == "run" for each in result.checks):
        result.checks.append(CheckResult(name="run", verdict="unknown"))
    run = result.check("run")
    run.verdict, result.verdict = worst([run.verdict, "unknown"]), worst([result.verdict, "unknown"])
    run.reason = run.reason or f"the run folder could not be written: {error.strerror}"
    run.reason_codes = run.reason_codes or ["lab-error"]


class SingleRun:
    def __init__(
        self,
        pool: ClusterPool,
        scenario: Scenario,
        options: RunOptions,
        folder: RunFolder,
        top: Path,
        stop: threading.Event | None = None,
        budget: Budget | None = None,
        making: Making | None = None,
    ) -> None:
        """`top` is the folder of the whole command, which nodes must not see. Setting `stop` interrupts the run.

        It has a `making` if another run has ordered it.
        """
        self._stop = stop or threading.Event()
        self._is_reusable = False
        self._last_wait = ""
        self._held: LiveRun | None = None
        self._pool = pool
        self._scenario = scenario
        self._options = options
        self._folder = folder
        self._top_folder = top
        self._making = making
        self._variant = making.name if making and not making.order.is_a_trial else None
        self._budget = budget or Budget()
        self._tell: Callable[[str], None] = making.news.append if making else options.progress.stage
        self._memory = MemoryGauge()
        self._system: System | None = None
        self.remarks: list[Remark] = []
        """What the history is to open with."""
        self._observations, self._troubles = plan_observations(scenario)
        folder.scenario_file.write_text(dump_scenario(scenario), encoding="utf-8")
        self._recorder = Recorder(folder, Secrets(scenario, options.caller), options.progress)
        self._runs = Runs(Run(scenario, self._recorder.history, folder.path))

    def to_result(self, cell: str | None = None) -> Result:
        with contextlib.ExitStack() as holding:
            result = self._run_and_store(cell, holding)
            if self._options.hold and self._held and result.verdict != "pass":
                self._stop.set()
                self._options.hold(self._held, result)
        return result

    @contextlib.contextmanager
    def idle(self) -> Iterator[LiveRun]:
        """The cluster with no job started."""
        with contextlib.closing(self._recorder), contextlib.ExitStack() as undo:
            yield self._start_cluster(undo)

    def _run_and_store(self, cell: str | None, holding: contextlib.ExitStack) -> Result:
        folder, was_interrupted = self._folder, False
        try:
            with self._making.turn.ending_with(self._recorder.history) if self._making else contextlib.nullcontext():
                self._perform(holding if self._options.hold else None)
            if not self._variant:
                with contextlib.closing(self._others):
                    self._run_others()
        except KeyboardInterrupt:
            was_interrupted = True
            self._note_trouble("interrupted", "the run was interrupted")
        except LabError as error:
            self._note_trouble(cast("ReasonCode", error.code), str(error))
        except OSError as error:
            self._note_trouble("lab-error", f"the lab could not go on: {error}")
        except Exception as error:
            # Python wraps what is raised while it makes a class, as it does during an import.
            if was_interrupted := isinstance(error.__cause__, KeyboardInterrupt):
                self._note_trouble("interrupted", "the run was interrupted")
            else:
                self._note_trouble("crashed", f"the lab crashed; please report this.\n{traceback.format_exc()}")
        except BaseException:
            with contextlib.suppress(OSError):
                self._recorder.close()
            raise
        try:
            self._recorder.close()
        except OSError as error:
            self._recorder.history.add(LabTrouble(reason=f"the run folder could not be written: {error.strerror}"))
        result = self._judge()
        if any(check.findings for check in result.checks):
            self._attach_code(result)
        self._recorder.secrets.mask_result(result)
        result.folder, result.cell, result.interrupted = str(folder.path), cell, was_interrupted
        result.seed, result.seconds = self._options.seed, round(self._recorder.now(), 3)
        _log.debug("%s: %s", folder.path, {check.name: check.verdict for check in result.checks})
        self._store(result)
        if was_interrupted:
            raise Interrupted(result)
        return result

    def _attach_code(self, result: Result) -> None:
        from distlab.lab.excerpts.attaching import attach_code
        from distlab.lab.excerpts.literal_secrets import mask_literals
        from distlab.lab.excerpts.project_files import ProjectFiles

        def mask(text: str) -> str:
            return mask_literals(self._recorder.secrets.mask(text), self._options.caller.variables)

        main, others = self._runs.main, self._runs_by_name()
        try:
            files = ProjectFiles(main, others.values(), time.time() - self._recorder.now(), mask)
            attach_code(result.findings, main, others, files)
        except Exception:
            # Another package's check may record any stack, and the verdict stands without the code.
            _log.debug("the findings' code could not be read", exc_info=True)

    def _runs_by_name(self) -> dict[str, Run]:
        """The other runs, as findings name them."""
        return dict(self._runs.variants)

    def _note_trouble(self, code: ReasonCode, reason: str, check: str = "run") -> None:
        # The history in memory has it even if the disk is full.
        with contextlib.suppress(OSError):
            self._recorder.add(LabTrouble(reason=reason, code=code, check=check))

    def _store(self, result: Result) -> None:
        try:
            self._folder.write_result(result)
            if self._options.writes_report:
                from distlab.report.html.writer import write_report

                history = self._folder.read_history() if self._recorder.secrets else self._recorder.history
                write_report(self._folder, self._scenario, history, result)
        except OSError as error:
            mark_as_unstored(result, error)

    def _perform(self, holding: contextlib.ExitStack | None) -> None:
        """The cluster is gone afterwards, unless `holding` takes that over."""
        options = self._options
        with contextlib.ExitStack() as undo:
            live = self._start_cluster(undo)
            live.on_tick += [self._raise_if_stopped, self._memory.look]
            self._attend(live)
            if options.attend:
                undo.enter_context(options.attend(live, self._folder.path))
            if options.before_jobs:
                options.before_jobs(live)
            live.run_jobs()
            self._collect(live.context)
            if options.after_jobs:
                options.after_jobs(live)
            if options.stays_warm:
                live.context.cluster.warm_up_for_next_run()
            if holding is not None:
                holding.push(undo.pop_all())
                self._held = live
            else:
                # What a reader of values leaves on a node is not seen, and so cannot be undone.
                self._is_reusable = (
                    options.reuses_cluster and not self._observations.reads and not self._scenario.faults
                )

    def _raise_if_stopped(self) -> None:
        # Ctrl-C reaches only the main thread.
        if self._stop.is_set():
            raise KeyboardInterrupt
        if self._making and self._making.is_dropped:
            raise Dropped

    def _tell_of_wait(self, text: str) -> None:
        """A runtime calls it again and again while it waits."""
        self._raise_if_stopped()
        if text and text != self._last_wait:
            self._last_wait = text
            self._options.progress.stage(text)

    def _start_cluster(self, undo: contextlib.ExitStack) -> LiveRun:
        scenario, options, recorder = self._scenario, self._options, self._recorder
        if scenario.warm and not options.watched:
            recorder.add(Remark(kind="cold-start", message="started cold: a warm start needs the watcher"))
            scenario = scenario.model_copy(update={"warm": False})
        require_room(scenario, options.caller, options.runtime)
        effects = ConditionEffects(scenario, options.seed or 0)
        scan = scan_project(scenario.project)
        options.progress.stage(f"starting {counted(scenario.cluster.nodes, 'node')}")
        run_folders = [*scan.run_folders, str(self._top_folder)]
        cluster, gpus = self._pool.acquire(
            scenario,
            options.runtime,
            options.caller,
            effects.wiring,
            run_folders,
            scan.fingerprint,
            self._tell_of_wait,
            options.progress.announce,
        )
        undo.callback(lambda: self._pool.release(cluster, scan.fingerprint, self._is_reusable))
        self._system = cluster.plan.system
        start = self._describe(cluster, gpus, scan.fingerprint)
        recorder.secrets.learn(start, self._observations.file_patterns)
        for event in (start, *self._troubles, *self.remarks):
            recorder.add(event)
        for kind, message in (cluster.remarks | ({"gpus": gpus.remark} if gpus.remark else {})).items():
            recorder.add(Remark(kind=kind, message=message))
        names = "\n".join(sorted(withheld_variables(options.caller, cluster.plan.system)))
        for node in cluster.plan.nodes:
            cluster.connection.tell(node, WriteText(path=WITHHELD_NAMES, text=names))
        return LiveRun(RunContext(scenario, self._observations, options.caller, cluster, effects, gpus, recorder))

    def _describe(self, cluster: LiveCluster, gpus: Gpus, fingerprint: str) -> RunStarted:
        plan = cluster.plan
        return RunStarted(
            started_at=datetime.now().astimezone().isoformat(timespec="milliseconds"),
            runtime=cluster.runtime.name,
            seed=self._options.seed or 0,
            project=self._scenario.project,
            home=cluster.blueprint.home,
            addresses=cluster.addresses,
            second_addresses=cluster.second_addresses,
            dead_addresses=dead_addresses(plan, cluster.blueprint.wiring),
            machines=cluster.spread.machines if cluster.spread else {},
            shared=[disk.path for disk in plan.disks if disk.shared],
            private=[disk.path for disk in plan.disks if not disk.shared],
            gpus=gpus.mode,
            warm=plan.templates is not None,
            watched=self._options.watched,
            libraries=list(plan.system.libraries),
            fingerprint=fingerprint,
            recorded=recordable(self._options.watched, self._observations.events),
            checks=self._observations.checks,
            variant=self._variant,
        )

    def _collect(self, context: RunContext) -> None:
        scenario, cluster, recorder = self._scenario, context.cluster, self._recorder
        collect_files(
            checked_paths(scenario, self._observations, recorder.history.run), cluster, recorder, self._folder
        )
        collect_reads(cluster, recorder)
        collect_memory_kills(cluster, recorder)
        failed = [failed_processes(recorder.history, job) for job in scenario.jobs]
        if any(failed):
            from distlab.execution.withheld.noting import note_withheld

            note_withheld(context, failed)
        if not (reads := self._observations.reads):
            return
        from distlab.readers.gather import gather_readings

        def ask_node(node: str, module: str, request: dict[str, Any]) -> dict[str, Any]:
            env = context.node_environment(node) | {"DISTLAB_PROBE": "off"}
            helper = RunHelper(
                argv=[cluster.plan.system.python, "-m", module], env=env, cwd="/", stdin=json.dumps(request)
            )
            reply = cluster.connection.ask(node, helper)
            try:
                return dict(json.loads(reply.out))
            except ValueError:
                raise LabError(f"the metric reader on {node} failed: {reply.err.strip()[-500:]}") from None

        recorder.logs.close()
        for reading in gather_readings(scenario, reads, recorder.history, recorder.logs.lines, ask_node):
            recorder.add(reading)

    def _attend(self, live: LiveRun) -> None:
        live.on_tick.append(self._budget.require_some)

    def _judge(self) -> Result:
        return judge(self._runs)

    def _run_others(self) -> None:
        for active in active_checks(self._scenario):
            try:
                self._run_variants(active)
            except OutOfBudget:
                self._recorder.add(BudgetSpent(check=active.name))

    def _run_variants(self, active: ActiveCheck) -> None:
        asked: list[str] = []
        while wanted := self._next_variants(active, asked):
            for name, scenario in wanted.items():
                asked.append(name)
                if name not in self._runs:
                    purpose = f"running {name}, for {active.name} to compare with"
                    self._runs.variants[name] = self._take(name, Order(scenario, self._budget), purpose).main
                self._recorder.add(VariantRun(check=active.name, name=name))

    def _next_variants(self, active: ActiveCheck, asked: list[str]) -> dict[str, Scenario]:
        try:
            return {} if evidence.is_in_vain(active, self._runs) else wanted_variants(active, self._runs, asked)
        except Exception:
            self._note_trouble("crashed", active.crash(), active.name)
            return {}

    def _take(self, name: str, order: Order, purpose: str) -> Runs:
        """Another run, in a folder of this one. If the budget cuts it short, nothing of it is kept."""
        if not self._others.made(name, order):
            order.budget.require_some()
        self._tell(purpose)
        return self._others.take(name, order, self._tell)

    @cached_property
    def _others(self) -> OtherRuns:
        main, making = self._runs.main, self._making
        room = making.room if making else Room(main, self._memory, self._options, self._budget.seconds)
        return OtherRuns(self._folder.variants, room, self._make, self._expected_runs, self._raise_if_stopped)

    @cached_property
    def _foresight(self) -> Foresight:
        def made(name: str, scenario: Scenario) -> Run | None:
            runs = self._others.made(name, Order(scenario, self._budget))
            return runs.main if runs else None

        return Foresight(self._runs.main, made)

    def _expected_runs(self) -> dict[str, Order]:
        return {name: Order(scenario, self._budget) for name, scenario in self._foresight.variants().items()}

    def _make(self, making: Making) -> Runs:
        quiet = dataclasses.replace(
            self._options, progress=Progress(), before_jobs=None, after_jobs=None, attend=None, hold=None
        )
        folder, order = RunFolder.create(self._folder.variants / making.name), making.order
        other = SingleRun(self._pool, order.scenario, quiet, folder, self._top_folder, self._stop, order.budget, making)
        other.to_result()
        return other._runs

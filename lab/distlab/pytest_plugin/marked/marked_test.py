"""Runs a marked test on a cluster, and ends it as its ranks did."""

from __future__ import annotations

import itertools
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import pytest

from distlab.base.errors import LabError, ScenarioError
from distlab.base.words import name_ranks, one_of
from distlab.history.folder import RunFolder
from distlab.history.progress import Progress
from distlab.history.result import Note, Result
from distlab.history.roster import Actor
from distlab.lab.options import RunOptions
from distlab.pytest_plugin import FAILURE
from distlab.pytest_plugin.folders import as_typed, new_folder, runs_folder
from distlab.pytest_plugin.marked import failures, packing
from distlab.pytest_plugin.marked.coordinator import RankCoordinator
from distlab.pytest_plugin.marked.fixtures.plan import Candidate, candidates_for
from distlab.pytest_plugin.marked.messages import RankOutcome
from distlab.pytest_plugin.reports import plain_traceback
from distlab.pytest_plugin.runs import Runs
from distlab.report.text import output_line
from distlab.report.verdict import verdict_text
from distlab.report.wording import gist
from distlab.scenario.model.registry import LAUNCHERS, traits_of
from distlab.scenario.model.scenario import Scenario

_JOB = "main"
_IN_RANK = "distlab.pytest_plugin.marked.in_rank"
# A test's ranks have little to do, so a deadlock is called sooner than in a job.
_HANG_AFTER_S = 5
_NOT_FOR_A_MARK = {
    "matrix": "use @pytest.mark.parametrize, with a distlab mark on each pytest.param",
    "command": "the test's function is what runs; the `lab` fixture runs commands",
    "jobs": "the test's function is the one job; the `lab` fixture runs others",
    "project": "the project is pytest's rootdir; `mounts` adds other folders",
}
# A rank keeps its node's variables, such as MASTER_ADDR. These are only defaults, which a fixture may change.
_LABS_DEFAULTS = ("OMP_NUM_THREADS", "HF_HUB_OFFLINE", "WANDB_MODE", "LANG")
_OUTPUTS_SHOWN, _OUTPUT_BYTES = 16, 100_000


def run_on_every_rank(item: pytest.Function) -> None:
    __tracebackhide__ = True
    runs, options = Runs.of(item.config), _options(item)
    runtime, seed, backend = (options.pop(name, None) for name in ("runtime", "seed", "backend"))
    joins = options.pop("process_group", True)
    try:
        scenario = _scenario(item, runs, options, joins)
        fixtures = candidates_for(item)
        call = packing.pack(item, Path(scenario.project), fixtures)
        filled = [folder for folder in map(Path, call.folders_to_make) if any(folder.iterdir())]
        coordinator = RankCoordinator(call, filled, joins, backend)
        # Outside the project, the run folder neither has to be hidden from the nodes nor outlives a pass.
        with tempfile.TemporaryDirectory(prefix="distlab-test-") as draft:
            progress = _Echo() if item.config.getoption("capture", None) == "no" else Progress()
            how = RunOptions(
                runtime=runtime,
                seed=seed,
                out=Path(draft, "run"),
                progress=progress,
                writes_report=False,
                reuses_cluster=True,
                before_jobs=coordinator.attach,
                after_jobs=coordinator.take_back_folders,
            )
            result = runs.run(scenario, how, item.nodeid)
            _account_for(fixtures, item, result, coordinator)
            _Ending(item, runs, scenario, result, coordinator).conclude()
    except (ScenarioError, LabError) as error:
        if FAILURE in item.stash:
            raise
        _fail(item, f"@pytest.mark.distlab: {error}")


def _account_for(fixtures: list[Candidate], item: pytest.Item, result: Result, coordinator: RankCoordinator) -> None:
    failed = {name: why for each in coordinator.outcomes.values() for name, why in each.failed_fixtures.items()}
    for each in fixtures:
        remark = each.remark
        if why := failed.get(each.fixture.name):
            remark = f"the fixture `{each.fixture.name}` ran only in pytest's process, since in a rank it raised {why}"
        elif each.why_not is None and each.fixture.teardown_on != "none":
            each.setup.excuse_teardown()
        if remark:
            result.notes.append(Note(kind="fixture", message=remark))
            item.add_report_section("call", "distlab note", remark)


def _fail(item: pytest.Item, text: str, summary: str | None = None) -> NoReturn:
    item.stash[FAILURE] = plain_traceback(text, summary or text)
    raise pytest.fail.Exception(text, pytrace=False) from None


def _options(item: pytest.Function) -> dict[str, Any]:
    """The keywords of all the test's marks. A parameter's mark counts as nearer than the function's."""
    options: dict[str, Any] = {}
    of_parameters = [mark for mark in getattr(getattr(item, "callspec", None), "marks", ()) if mark.name == "distlab"]
    for mark in [*reversed(list(item.iter_markers("distlab"))), *of_parameters]:
        if mark.args:
            pytest.fail("@pytest.mark.distlab takes only keywords, as in nodes=2, ranks_per_node=2", pytrace=False)
        options |= mark.kwargs
    for name in _NOT_FOR_A_MARK.keys() & options.keys():
        pytest.fail(f"@pytest.mark.distlab takes no `{name}`: {_NOT_FOR_A_MARK[name]}", pytrace=False)
    return options


def _scenario(item: pytest.Function, runs: Runs, options: dict[str, Any], joins: bool) -> Scenario:
    project = item.config.rootpath if item.path.is_relative_to(item.config.rootpath) else item.path.parent
    warm = options.pop("warm", True)
    if warm is not False:
        warm = [_IN_RANK, *([] if warm in (True, None) else [warm] if isinstance(warm, str) else warm)]
    # Docker keeps a cluster only for tests that ask for the same disks. So all share the folder above each
    # `tmp_path`, and the place for run folders is hidden before the first failure has put one there.
    shared = [temporary] if (temporary := packing.temporary_root(item.config)) else []
    unseen = [*shared, *filter(None, [runs_folder(item.config)])]
    hidden = [folder for folder in unseen if project.resolve() in folder.parents]
    cluster = {"shared": list(map(str, shared)), "hide": list(map(str, hidden))}
    command = ["python", "-c", f"from {_IN_RANK} import main; main()"]
    env = {name: value for name, value in packing.variables_set(item.config).items() if name in _LABS_DEFAULTS}
    job = {"command": command, "launcher": "env", "env": env, "independent": not joins}
    document = {"project": str(project), "cluster": cluster, "jobs": {_JOB: job}, "hang_after": _HANG_AFTER_S}
    scenario = runs.load(document, warm=warm, **options)
    if not scenario.jobs[_JOB].traits.sets_torch_variables:
        fitting = one_of(sorted(name for name in LAUNCHERS if traits_of(name).sets_torch_variables))
        raise ScenarioError(f"the launcher must be {fitting}, which tell a rank how to join its group")
    # Tests give all ranks one batch, or train a plain model beside the wrapped one, in order to compare them.
    return scenario.model_copy(update={"checks": {"data": False, "replicas": False} | scenario.checks})


class _Echo(Progress):
    """Under `pytest -s`, output is shown as it comes."""

    def output(self, actor: Actor, lines: list[str]) -> None:
        who = actor.node if actor.rank is None else f"rank {actor.rank}"
        for line in lines:
            print(f"[{who}] {output_line(line)}")


class _Ending:
    def __init__(
        self, item: pytest.Function, runs: Runs, scenario: Scenario, result: Result, coordinator: RankCoordinator
    ) -> None:
        self._item = item
        self._runs = runs
        self._scenario = scenario
        self._result = result
        self._outcomes = coordinator.outcomes
        self._history = coordinator.history
        self._folder = RunFolder(Path(result.folder or ""))
        self._ranks = range(sum(scenario.ranks_by_node(_JOB).values()))

    def conclude(self) -> None:
        __tracebackhide__ = True
        result, scenario, outcomes = self._result, self._scenario, self._outcomes
        self._add_output()
        # With `expect`, `accept` or a fault, ranks may fail in a run that passes, and the verdict decides.
        own = failures.own_failures(outcomes, self._history, _JOB) if result.verdict == "fail" else {}
        if own and scenario.expect is None:
            self._fail_as_ranks_did(own)
        if skip := failures.reason_to_skip(outcomes, self._history, result, _JOB):
            if skip.kind == "xfailed":
                pytest.xfail(skip.message)
            if skip.place:
                self._item.stash[FAILURE] = (*skip.place, f"Skipped: {skip.message}")
            pytest.skip(skip.message)
        if result.verdict != "pass":
            self._keep_folder()
            _fail(self._item, verdict_text(result, reproduce=self._command()), gist(result).split("\n")[0])
        is_meant_to_end_early = scenario.faults or scenario.expect or scenario.until or scenario.accept
        if (silent := [rank for rank in self._ranks if rank not in outcomes]) and not is_meant_to_end_early:
            self._keep_folder()
            message = f"{name_ranks(silent)} exited with 0 before the test returned"
            _fail(self._item, f"{message}\nrun folder {result.folder}", message)
        result.folder = None
        self._runs.record(self._item, scenario, result, "mark")

    def _fail_as_ranks_did(self, own: dict[int, RankOutcome]) -> NoReturn:
        __tracebackhide__ = True
        self._keep_folder()
        shown = failures.merged_traceback(own)
        if any(finding.kind != "rank-failed" for finding in self._result.findings) or self._scenario.faults:
            shown.addsection("distlab", verdict_text(self._result, reproduce=self._command()))
        else:
            title, lines, separator = shown.sections.pop()
            places = [f"run folder {self._result.folder}", f"reproduce  {self._command()}"]
            shown.addsection(title, "\n".join(filter(None, [lines, *places])), separator)
        self._item.stash[FAILURE] = shown
        raise failures.stand_in(next(iter(own.values())))

    def _command(self) -> str:
        result, item = self._result, self._item
        nodeid = f"{as_typed(item.config, item.path)}::{item.nodeid.partition('::')[2]}"
        runtime = [f"--distlab-runtime={result.runtime}"] if result.runtime else []
        return shlex.join(["pytest", nodeid, *runtime, f"--distlab-seed={result.seed}"])

    def _keep_folder(self) -> None:
        from distlab.report.html.writer import write_report

        kept = RunFolder(new_folder(self._item.config, self._item.nodeid))
        for entry in list(self._folder.path.iterdir()):
            shutil.move(entry, kept.path)
        self._result.folder = str(kept.path)
        kept.write_result(self._result)
        write_report(kept, self._scenario, kept.read_history(), self._result)
        self._runs.record(self._item, self._scenario, self._result, "mark")

    def _add_output(self) -> None:
        if self._item.config.getoption("capture", None) == "no":
            return
        ranks_by_text: dict[str, list[int]] = {}
        for rank in self._ranks:
            if text := _tail(self._folder.logs / f"{_JOB}.rank{rank}.log"):
                ranks_by_text.setdefault(text, []).append(rank)
        blamed = {rank for finding in self._result.findings for rank in finding.ranks}
        blamed |= failures.own_failures(self._outcomes, self._history, _JOB).keys() if blamed else set()
        in_order = sorted(ranks_by_text.items(), key=lambda each: blamed.isdisjoint(each[1]))
        for text, ranks in itertools.islice(in_order, _OUTPUTS_SHOWN):
            self._item.add_report_section("call", f"stdout of {name_ranks(ranks)}", text)


def _tail(log: Path) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        skipped = file.seek(max(0, log.stat().st_size - _OUTPUT_BYTES))
        lines = file.read().decode(errors="replace").removesuffix("\n").split("\n")
    return "\n".join(
        [f"... {skipped:,} earlier bytes are in logs/{log.name}"] * bool(skipped) + [*map(output_line, lines)]
    )

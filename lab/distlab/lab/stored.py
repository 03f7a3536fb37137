"""A run folder, opened again."""

from __future__ import annotations

import math
import os
from functools import cached_property
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import CheckResult, Result
from distlab.history.runs import Run, Runs
from distlab.protocol.audit import ColdRun, TrialRun
from distlab.protocol.events import VariantRun
from distlab.scenario.loading.loader import load_stored
from distlab.scenario.model.scenario import Scenario


class StoredRun:
    """Each part is read when it is first asked for. One that cannot be read raises ScenarioError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = RunFolder(folder)

    def __repr__(self) -> str:
        return f"StoredRun({str(self.folder)!r})"

    @cached_property
    def result(self) -> Result | None:
        """As it was stored. None if the lab did not live to judge the run."""
        return self._files.read_result() if self._files.result_file.exists() else None

    @cached_property
    def scenario(self) -> Scenario:
        return load_stored(self._files.scenario_file)

    @cached_property
    def history(self) -> History:
        """A matrix and repeats have none of their own: see `cells`."""
        return self._files.read_history()

    @cached_property
    def cells(self) -> dict[str, StoredRun]:
        """The runs of a matrix or of repeats, by name, in the order in which they were planned."""
        return {
            name: StoredRun(self._files.cells / name)
            for name in self._cell_names()
            if RunFolder(self._files.cells / name).exists
        }

    @cached_property
    def variants(self) -> dict[str, StoredRun]:
        """The runs that checks asked for in order to compare this one with them, and those of an audit, by name."""
        events = self.history.events if self._files.history_file.exists() else []
        asked = [each for each in events if isinstance(each, VariantRun | TrialRun | ColdRun)]
        paths = {each.name: self._files.variants / Path(each.name).name for each in asked}
        return {name: StoredRun(path) for name, path in paths.items() if RunFolder(path).exists}

    def judge(self) -> Result:
        """Judges it again with this release's checks, and no cluster. The folder is not changed."""
        from distlab.checks.judging import judge
        from distlab.lab.excerpts.restoring import restore_code

        stored = self.result
        if not self._files.history_file.exists():
            result = self._judge_cells()
        elif self.scenario.audit:
            result = self._judge_audit()
        else:
            result = judge(self._as_runs())
        if stored:
            result.seed, result.seconds, result.cell = stored.seed, stored.seconds, stored.cell
            result.interrupted = stored.interrupted
            if not result.cells:
                restore_code(result.findings, stored.findings)
        result.folder = str(self.folder)
        return result

    def _as_run(self) -> Run:
        return Run(self.scenario, self.history, self.folder)

    def _as_runs(self) -> Runs:
        asked = {each.name for each in self.history.of(VariantRun)}
        return Runs(self._as_run(), {name: each._as_run() for name, each in self.variants.items() if name in asked})

    def _judge_audit(self) -> Result:
        from distlab.checks.audit.merging import judge_audit
        from distlab.checks.audit.runs import AuditRuns

        audit = AuditRuns(self._as_runs())
        audit.stored = {name: each._as_runs() for name, each in self.variants.items() if name not in audit.given}
        result = judge_audit(audit)
        if result.audit and self._files.audit_file.exists():
            result.audit.scenario = self._files.audit_file.name
        return result

    def _cell_names(self) -> list[str]:
        listed = [Path(each.cell).name for each in self.result.cells if each.cell] if self.result else []
        return listed or sorted(path.name for path in self._files.cells.glob("*") if path.is_dir())

    def _judge_cells(self) -> Result:
        from distlab.lab.batch import combine

        results = []
        for name in self._cell_names():
            # Not `self.cells`, which would keep every cell's history in memory.
            result = (
                StoredRun(self._files.cells / name).judge()
                if name in self.cells
                else _unknown(f"cells/{name} is missing")
            )
            results.append(result.model_copy(update={"cell": name}))
        # Only the stored result knows how many runs were planned, and whether they all took place.
        own = (self.result or _unknown("the lab ended before it had judged all the runs")).checks
        return combine(results, 0 if own else math.prod(map(len, self.scenario.matrix.values())), own)


def _unknown(reason: str) -> Result:
    check = CheckResult(name="run", verdict="unknown", reason=reason, reason_codes=["evidence-lost"])
    return Result(verdict="unknown", checks=[check])


def open_stored(named: str | os.PathLike[str], caller: Caller) -> StoredRun:
    """The folder that was named, or one of whose files was."""
    if not os.path.exists(path := caller.path(named)):
        raise ScenarioError(f"{os.fspath(named)}: no such run folder")
    path = path.resolve() if path.is_dir() else path.resolve().parent
    if not RunFolder(path).exists:
        lacking = "history.jsonl" if RunFolder(path).scenario_file.is_file() else "scenario.yaml"
        raise ScenarioError(f"{caller.shorten(path)} is not a run folder: it has no {lacking}")
    return StoredRun(path)

"""The run folder: how a run is stored and opened again."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from distlab.base.errors import ScenarioError
from distlab.history.history import History
from distlab.history.records import from_record
from distlab.history.result import Result
from distlab.history.roster import Actor
from distlab.protocol.events import Event, LabTrouble, RunEnded

FORMAT = 1
_FIRST_EVENT = re.compile(rb'\W*event":"(run-started|run-ended|remark|lab-trouble)","time":')
_RESULT = re.compile(rb'\W*format": \d+,\s*"verdict": ')


def _head(file: Path) -> bytes:
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(100)
    return b""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.result_file = path / "result.json"
        self.scenario_file = path / "scenario.yaml"
        self.history_file = path / "history.jsonl"
        self.report_file = path / "report.html"
        self.audit_file = path / "audit.scenario.yaml"
        self.logs = path / "logs"
        self.files = path / "files"
        self.data = path / "data"
        self.cells = path / "cells"
        self.variants = path / "references"
        self.debug_log = path / "debug.log"

    @property
    def exists(self) -> bool:
        """Whether the lab made this folder, for one run or for several."""
        if not os.path.isfile(self.scenario_file):
            return False
        if os.path.isdir(self.cells) and (os.path.isfile(self.result_file) or any(self.cells.glob("*/history.jsonl"))):
            return True
        return os.path.isfile(self.history_file)

    @property
    def is_labs_own(self) -> bool:
        """Whether its files also hold what the lab writes. A user's folder may have files of the same names."""
        if not self.exists:
            return False
        histories = [self.history_file, *itertools.islice(self.cells.glob("*/history.jsonl"), 1)]
        is_starting = os.path.isdir(self.logs) and os.path.isfile(self.history_file) and not _head(self.history_file)
        has_events = any(_FIRST_EVENT.match(_head(each)) for each in histories)
        return is_starting or has_events or _RESULT.match(_head(self.result_file)) is not None

    @classmethod
    def create(cls, path: Path) -> RunFolder:
        """Makes a run folder at a path that is new or empty, and never overwrites anything."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise ScenarioError(f"{path} is not empty; a run folder must be new or empty")
        except OSError as error:
            raise ScenarioError(f"cannot make the run folder {path}: {error.strerror}") from None
        return cls(path.resolve())

    def log_file(self, actor: Actor) -> Path:
        """Holds a rank's output, both streams and all attempts, as UTF-8 text."""
        who = f"rank{actor.rank}" if actor.rank is not None else f"{actor.role}.{actor.node}"
        return self.logs / f"{actor.job}.{who}.log"

    def write_result(self, result: Result) -> None:
        draft = self.result_file.with_suffix(".tmp")
        try:
            draft.write_text(json.dumps(result.model_dump(mode="json"), indent=2) + "\n", encoding="utf-8")
            draft.replace(self.result_file)
        finally:
            draft.unlink(missing_ok=True)

    def read_result(self) -> Result:
        try:
            result = Result.model_validate(json.loads(self.result_file.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, ValidationError) as error:
            raise ScenarioError(f"cannot read {self.result_file}: {error}") from None
        if result.format > FORMAT:
            raise ScenarioError(f"{self.path} has format {result.format}; upgrade distlab to open it")
        return result

    def read_history(self) -> History:
        """All that was recorded. A damaged line, or a missing end, becomes a reason why the run cannot pass."""
        history = History(self._read_events())
        if not history.of(RunEnded):
            history.add(
                LabTrouble(reason="history.jsonl ends before the run did, so events were lost", code="evidence-lost")
            )
        return history

    def _read_events(self) -> Iterator[Event]:
        try:
            lines = self.history_file.open(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ScenarioError(f"{self.path} is not a run folder: history.jsonl: {error.strerror}") from None
        with lines:
            for number, line in enumerate(lines, 1):
                try:
                    event = from_record(json.loads(line)) if line.strip() else None
                except (ValueError, TypeError, KeyError):
                    event = LabTrouble(
                        reason=f"line {number} of history.jsonl is damaged, so events were lost", code="evidence-lost"
                    )
                if event is not None:
                    yield event

"""Waits for a moment in a job: a line of output, a file, or a time."""

from __future__ import annotations

import re

from distlab.execution.recorder import Recorder
from distlab.history.batch_scripts import is_scripts_shell
from distlab.history.roster import Process
from distlab.protocol.events import Event, FileChanged, JobStarted
from distlab.scenario.model.faults import Trigger


class TriggerWatch:
    def __init__(self, trigger: Trigger, default_job: str, recorder: Recorder) -> None:
        self._trigger = trigger
        self._job = trigger.job or default_job
        self._recorder = recorder
        self._pattern = None if trigger.output is None else re.compile(trigger.output)
        self._due_at: float | None = None
        recorder.on_event.append(self._on_event)
        if self._pattern:
            recorder.on_output.append(self._on_output)
            recorder.on_partial_line.append(self._on_output)

    def has_fired(self, at_least_s_ago: float = 0) -> bool:
        return self._due_at is not None and self._recorder.now() >= self._due_at + at_least_s_ago

    def _on_event(self, event: Event) -> None:
        trigger = self._trigger
        if self._due_at is not None:
            return
        if isinstance(event, JobStarted) and event.job == self._job and trigger.after is not None:
            self._due_at = event.time + trigger.after
        elif isinstance(event, FileChanged) and trigger.file and event.how not in ("remove", "move", "rmdir"):
            if self._recorder.history.matches(trigger.file, event.path):
                self._due_at = event.time

    def _on_output(self, process: Process, lines: list[str]) -> None:
        trigger = self._trigger
        # With no job and no rank named, a line from any job counts.
        is_any_job = trigger.job is None and trigger.rank is None
        if self._due_at is not None or self._pattern is None or not (is_any_job or process.job == self._job):
            return
        rank = None if is_scripts_shell(process) else self._recorder.history.roster.actor(process.id).rank
        if trigger.rank in (None, rank) and any(map(self._pattern.search, lines)):
            self._due_at = self._recorder.now()

"""Waits for a moment in a job: a line of output, a file, a time, an optimizer step, or a save."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from distlab.execution.recorder import Recorder
from distlab.execution.step_gates import StepGates
from distlab.history.batch_scripts import is_scripts_shell
from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.events import Event, FileChanged, JobStarted
from distlab.scenario.model.faults import Trigger


class Sign(NamedTuple):
    """A line or a file that matches a trigger."""

    process: Process
    text: str
    """The line, or the file's path."""


def rank_of(process: Process, history: History) -> int | None:
    """The rank whose output a process's is."""
    return None if is_scripts_shell(process) else history.roster.actor(process.id).rank


class TriggerWatch:
    def __init__(
        self, trigger: Trigger, default_job: str, recorder: Recorder, gates: StepGates, hears_any_job: bool = False
    ) -> None:
        self._trigger = trigger
        self._job = trigger.job or default_job
        self._hears_any_job = hears_any_job and trigger.job is None and trigger.rank is None
        self._recorder = recorder
        self._pattern = None if trigger.output is None else re.compile(trigger.output)
        self._due_at: float | None = None
        self.gate = None if trigger.step is None else gates.add(self._job, trigger.step, trigger.rank)
        """For a step. It holds the ranks until it is opened."""
        self.save_gate = None if trigger.writing is None else gates.add_for_saves(self._job, trigger)
        """For `writing`. It holds the ranks that save until it is opened."""
        if trigger.after is not None and recorder.history.planned_ranks(self._job):
            # It is set up for an attempt that follows a preemption.
            self._due_at = recorder.now() + trigger.after
        self.on_line: list[Callable[[Process, str], None]] = []
        """Each gets the job's whole lines, before they are matched."""
        self.on_sign: list[Callable[[Sign], None]] = []
        """Each gets every match, of whichever rank."""
        recorder.on_event.append(self._on_event)
        if self._pattern:
            recorder.on_output.append(self._on_output)
            recorder.on_partial_line.append(lambda process, lines: self._on_output(process, lines, are_whole=False))

    def has_fired(self, at_least_s_ago: float = 0) -> bool:
        if gate := self.gate or self.save_gate:
            return gate.is_reached
        return self._due_at is not None and self._recorder.now() >= self._due_at + at_least_s_ago

    def let_go(self) -> None:
        if gate := self.gate or self.save_gate:
            gate.open()

    def _on_event(self, event: Event) -> None:
        trigger, history = self._trigger, self._recorder.history
        if isinstance(event, JobStarted) and event.job == self._job and trigger.after is not None:
            self._due_at = event.time + trigger.after
        elif isinstance(event, FileChanged) and trigger.file and event.how not in ("remove", "move", "rmdir"):
            process = history.roster.processes[event.process]
            if self._hears(process) and history.matches(trigger.file, event.path):
                self._on_sign(Sign(process, history.shorten(event.path)))

    def _hears(self, process: Process) -> bool:
        return self._hears_any_job or process.job == self._job

    def _on_output(self, process: Process, lines: list[str], are_whole: bool = True) -> None:
        for line in lines if self._hears(process) else ():
            for listener in self.on_line if are_whole else ():
                listener(process, line)
            if self._pattern and self._pattern.search(line):
                self._on_sign(Sign(process, line))

    def _on_sign(self, sign: Sign) -> None:
        if self._due_at is None and self._trigger.rank in (None, rank_of(sign.process, self._recorder.history)):
            self._due_at = self._recorder.now()
        for listener in self.on_sign:
            listener(sign)

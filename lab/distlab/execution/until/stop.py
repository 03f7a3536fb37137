"""Chooses the moment at which a job that has reached its `until` is stopped."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable

from distlab.execution.collecting import checked_paths
from distlab.execution.context import RunContext
from distlab.execution.present_ranks import present_ranks
from distlab.execution.sightings import RankState, rank_states, speaker_of
from distlab.execution.step_gates import StepGates
from distlab.execution.triggers import Sign, TriggerWatch, rank_of
from distlab.execution.until.catching_up import CatchingUp
from distlab.execution.until.saves import Saves
from distlab.history.roster import Process
from distlab.protocol.events import Event, FileChanged, UntilReached
from distlab.protocol.reports import Waiting
from distlab.protocol.requests import Activity, AskForCalls, LookAtJob, Poll, Signal, TakeSnapshots
from distlab.scenario.model.faults import Trigger

# Looks are frequent at first, when most jobs can be stopped, and take stacks only later.
_EARLY_S, _EARLY_LOOK_S, _LATE_LOOK_S = 1.0, 0.03, 0.1
# The files of a checkpoint come one after another.
_FILE_SETTLING_S = 0.5
_LONGEST_SAVE_S = 15.0
# Many jobs print a step's line first, and save just after it.
_ROOM_FOR_A_FIRST_SAVE_S = 3.0
# Ranks that all wait are left to the watch for hangs, which needs a few polls more.
_ROOM_FOR_A_HANG_S = 4.0
_LONGEST_QUOTE = 200


class UntilStop:
    def __init__(self, trigger: Trigger, job: str, nodes: list[str], context: RunContext, gates: StepGates) -> None:
        self._trigger, self._job, self._nodes, self._context = trigger, job, nodes, context
        self._recorder = recorder = context.recorder
        self._history = recorder.history
        self._catching_up = CatchingUp(is_a_point_in_the_job=trigger.after is None)
        self._saves = Saves()
        self._unwritten = set(context.observations.file_patterns)
        """The patterns that checks ask about, and that no file has matched yet."""
        self._is_checked = re.compile(checked_paths(context.scenario, context.observations, self._history.run)).match
        self._watch = TriggerWatch(trigger, job, recorder, gates)
        gate = self._watch.gate
        self._own_gate = gate if gate and gate.job == job else None
        """Its ranks then stand still at the step, so none has to be seen catching up."""
        self._watch.on_line.append(self._on_line)
        self._watch.on_sign.append(self._on_sign)
        self._first: Sign | None = None
        self._began_at: float | None = None
        self._looked_at = self._excused_at = -math.inf
        self._saving_since: float | None = None
        self._states: dict[int, RankState] = {}
        self._behind: list[int] = []
        self._unfinished: list[str] = []
        self._activities: list[Activity] = []
        self._steps = Counter[int | None]()
        """For each rank, how often it has printed or been seen to send."""
        self._sent: dict[str, int] = {}
        self._tokens: dict[str, tuple[str | None, bool]] = {}
        """What each process last said that it waits in, and whether it had said the same before."""
        recorder.on_event.append(self._on_event)
        recorder.on_output.append(lambda process, _: self._count_step(process.id))
        recorder.on_waiting.append(self._on_waiting)

    @property
    def is_stopping(self) -> bool:
        """The trigger has fired, and the lab has looked at the ranks since."""
        return bool(self._own_gate.held) if self._own_gate else self._looked_at > 0

    def let_go(self) -> None:
        """The job is over, and another that waits at its step may go on."""
        self._watch.let_go()

    def restart_clock(self) -> None:
        """A rank that a fault or a debugger holds up is not late."""
        self._excused_at = self._recorder.now()

    def _own_rank(self, process: Process) -> int | None:
        return rank_of(process, self._history) if process.job == self._job else None

    def _count_step(self, process: str) -> None:
        if (actor := self._history.roster.actor(process)).job == self._job:
            self._steps[actor.rank] += 1

    def _on_line(self, process: Process, line: str) -> None:
        if (rank := self._own_rank(process)) is not None:
            self._catching_up.printed(rank, line, self._recorder.now())

    def _on_sign(self, sign: Sign) -> None:
        if (rank := self._own_rank(sign.process)) is not None:
            self._catching_up.arrived.add(rank)
        if self._first is None and self._watch.has_fired():
            self._first, self._began_at = sign, self._recorder.now()
            self._catching_up.begin(self._began_at, rank, sign.text if self._trigger.output else None)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, FileChanged) and event.how not in ("mkdir", "rmdir", "remove"):
            self._unwritten = {each for each in self._unwritten if not self._history.matches(each, event.path)}
            if event.how in ("overwrite", "create"):
                self._saves.began_again(event.process, event.path)

    def _on_waiting(self, report: Waiting) -> None:
        before, _ = self._tokens.get(report.process, (None, False))
        self._tokens[report.process] = (report.token, report.token is not None and report.token == before)

    def is_due(self, coming: Callable[[], set[int]]) -> bool:
        """Whether to stop the job now. `coming` gives the ranks that the lab has yet to start."""
        now = self._recorder.now()
        if (gate := self._watch.gate) and gate.has_waited_enough and not self._context.is_paused:
            return True
        if not self._watch.has_fired(_FILE_SETTLING_S if self._trigger.file else 0) or self._context.is_paused:
            return False
        if saves := self._watch.save_gate:
            save = saves.held[0]
            self._first = Sign(self._history.roster.processes[save.process], self._history.shorten(save.path))
            self._context.connection.ask_all(self._nodes, AskForCalls(job=self._job))
            return True
        if self._began_at is None:
            self._began_at = now
            self._catching_up.begin(now)
        is_early = now - self._began_at < _EARLY_S
        if now - self._looked_at < (_EARLY_LOOK_S if is_early else _LATE_LOOK_S):
            return False
        if self._own_gate:
            self._look([])
        else:
            self._look_at_ranks(coming(), with_stacks=not is_early)
        if self._behind:
            return self._has_waited_enough()
        self._saving_since = self._saving_since or now
        if self._unwritten and not self._own_gate and now - self._saving_since < _ROOM_FOR_A_FIRST_SAVE_S:
            return False
        return now - self._saving_since > _LONGEST_SAVE_S or (not self._unfinished and self._freeze_between_saves())

    def _look_at_ranks(self, coming: set[int], with_stacks: bool) -> None:
        history = self._history
        wanted = present_ranks(history, self._job, coming).values() if with_stacks and self._behind else ()
        self._look([speaker_of(each, self._activities, history) for each in wanted if each])
        in_collectives = {process for process, (_, is_same) in self._tokens.items() if is_same}
        self._states = rank_states(history, present_ranks(history, self._job, coming), self._activities, in_collectives)
        self._behind = self._catching_up.behind(self._states, self._looked_at)
        for node in self._nodes if self._behind else ():
            self._context.connection.tell(node, Poll(job=self._job))

    def _look(self, stacks_of: list[str]) -> None:
        replies = self._context.connection.ask_all(self._nodes, LookAtJob(job=self._job, stacks_of=stacks_of))
        self._looked_at = self._recorder.now()
        self._activities = [each for reply in replies.values() for each in reply.processes]
        sizes: dict[tuple[str, str], int] = {}
        for activity in self._activities:
            process, sent = activity["process"], sum(link["sent"] for link in activity["links"])
            if sent > self._sent.get(process, sent):
                self._count_step(process)
            self._sent[process] = sent
            if self._history.roster.actor(process).role != "launcher":
                sizes |= {(process, path): size for path, size in activity["writing"].items() if self._is_checked(path)}
        steps = {process: self._steps[self._history.roster.actor(process).rank] for process, _ in sizes}
        self._unfinished = self._saves.unfinished(sizes, steps, self._looked_at)

    def _has_waited_enough(self) -> bool:
        patience_s = self._context.patience_s
        if all(each.doing in ("waiting", "finished") for each in self._states.values()):
            patience_s += _ROOM_FOR_A_HANG_S
        return self._looked_at - max(self._catching_up.progressed_at, self._excused_at) > patience_s

    def _freeze_between_saves(self) -> bool:
        """A save can begin at any moment, so the last look is at a job that stands still."""
        self._context.connection.ask_all(self._nodes, AskForCalls(job=self._job))
        self._context.connection.ask_all(self._nodes, Signal(job=self._job, signal="SIGSTOP"))
        self._look([])
        if self._unfinished:
            self._context.connection.ask_all(self._nodes, Signal(job=self._job, signal="SIGCONT"))
        return not self._unfinished

    def record(self) -> None:
        """Says in the history how far the job had got."""
        if (gate := self._watch.gate) and (self._own_gate or gate.behind):
            self._behind, self._began_at = gate.behind, gate.began_at
        if self._behind:
            self._context.connection.ask_all(self._nodes, TakeSnapshots(job=self._job))
        first, now = self._first, self._recorder.now()
        event = UntilReached(job=self._job, behind=self._behind, finished=gate.finished if gate else [])
        event.waited_s = round(now - (self._began_at or now), 3)
        if first:
            # It is masked before it is cut, or the start of a secret could be left.
            event.set_off_by, event.text = first.process.id, self._recorder.secrets.mask(first.text)[:_LONGEST_QUOTE]
        self._recorder.add(event)

"""What a job made of a preemption's warning: `grace-outlasted`, and notes."""

from __future__ import annotations

import signal
from collections import Counter

from distlab.base.paths import shape_of
from distlab.checks.base import Outcome
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.batch_scripts import is_python, is_script
from distlab.history.error_messages import LOST_PEER
from distlab.history.failed_processes import describe_exception
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.history.roster import Process
from distlab.protocol.events import FileChanged, HandlerSet, Preempted, Raised, Snapshot
from distlab.scenario.model.declarations import FindingKind

GRACE_OUTLASTED = FindingKind("grace-outlasted", "a preempted job was killed before its handler had done its work")
_SAVE_SOONER = (
    "save at the next step after the signal, and write under a temporary name that is then renamed; if the save "
    "needs longer, ask the scheduler for an earlier warning and raise `grace`"
)
_AGREE_FIRST = (
    "only set a flag in the handler, all_reduce it after each step, and then save on every rank at the same step"
)
_LET_THE_TRAP_RUN = (
    "a shell runs its trap only once its command has ended, so start that with `&` and then `wait`; "
    "have the trap pass the signal on, and wait again"
)


class Grace:
    """The time between a warning and the kill."""

    def __init__(self, history: History, event: Preempted) -> None:
        self._history, self._event = history, event
        self._processes = history.roster.processes
        self._name = f"SIG{event.signal}"
        self._snapshots: dict[str, Snapshot] = {}
        for each in history.of(Snapshot):
            if event.signalled_at <= each.time <= event.time:
                self._snapshots.setdefault(each.process, each)
        self._saves = [
            each
            for each in history.of(FileChanged)
            if event.signalled_at <= each.time <= event.time and each.how in ("overwrite", "create", "rename")
            if (actor := history.actor(each)).job == event.job and actor.role != "launcher"
            if history.is_in_jobs_folders(each.path)
        ]

    def judge(self, outcome: Outcome) -> None:
        outcome.notes += self._errors()
        late = [each for each in map(self._processes.__getitem__, self._event.outlasted) if self._has_a_handler(each)]
        if not late or self._event.was_requested:
            return
        # The rank that is at work comes before those that only wait for it, and a shell comes last.
        late.sort(key=lambda x: (not self._unfinished(x), not is_python(x), bool(self._call(x)), not self._handles(x)))
        if self._saves and not any(self._unfinished(each) or self._handles(each) for each in late):
            saved = self._history.shorten(self._saves[0].path)
            message = (
                f"{self._event.job} wrote {saved} after {self._name} and then ran on until it was killed, "
                f"{self._event.grace_s:g} s later; if it exits once it has saved, it frees its nodes sooner"
            )
            outcome.notes.append(Note(kind="preemption", message=message, job=self._event.job))
        else:
            outcome.findings.append(self._finding(late))

    def _handlers(self, process: Process) -> dict[int, HandlerSet]:
        latest = {each.signal: each for each in self._history.of(HandlerSet) if each.process == process.id}
        return {number: each for number, each in latest.items() if each.function}

    def _has_a_handler(self, process: Process) -> bool:
        """A native library may catch a signal for its own ends, as `faulthandler` does."""
        if not is_python(process):
            return True
        # A script may pass its signal on as another.
        meant = [self._name] if process.id in self._event.handlers else [self._name, "SIGTERM", "SIGUSR1"]
        own = [each for each in self._history.of(HandlerSet) if each.process == process.id and each.function]
        return any(each.signal == getattr(signal, name) for each in own for name in meant)

    def _handles(self, process: Process) -> bool:
        """Whether it was inside a handler when the grace was over."""
        handlers = {(each.file, each.function) for each in self._history.of(HandlerSet) if each.process == process.id}
        snapshot = self._snapshots.get(process.id)
        return snapshot is not None and any((file, function) in handlers for file, _, function in snapshot.stack)

    def _call(self, process: Process) -> str | None:
        return self._snapshots[process.id].call if process.id in self._snapshots else None

    def _unfinished(self, process: Process) -> list[str]:
        """The files that it or a child was writing. One that it saves time and again has been whole since."""
        family = {each for each in self._event.unfinished if process in self._processes[each].lineage()}
        times = Counter(shape_of(each.path) for each in self._saves if each.process in family)
        paths = (path for each in sorted(family) for path in self._event.unfinished[each])
        is_saving_once = self._handles(process)
        return [path for path in paths if is_python(process) and (is_saving_once or times[shape_of(path)] <= 1)]

    def _place(self, process: Process) -> str | None:
        return self._history.source(self._snapshots[process.id].stack) if process.id in self._snapshots else None

    def _doing(self, process: Process) -> str:
        place, call = at(self._place(process)), self._call(process)
        if paths := self._unfinished(process):
            return f"was still writing {self._history.shorten(paths[0])}{place}"
        if self._handles(process):
            return f"was still in its handler{f', waiting in {call}' if call else ''}{place}"
        return f"{f'waited in {call}' if call else 'still ran'}{place}"

    def _who(self, process: Process) -> str:
        return "the batch script" if is_script(process) else str(self._history.roster.actor(process.id))

    def _finding(self, late: list[Process]) -> Finding:
        history, event, first = self._history, self._event, late[0]
        shells = [each for each in late if not is_python(each)]
        is_at_work = bool(self._unfinished(first)) or self._handles(first)
        # Its ranks would have acted on the signal if the script had passed it on.
        if shells and not is_at_work and first.id not in event.handlers:
            first = shells[0]
        message = f"{self._who(first)} {self._doing(first)} when it was killed, {event.grace_s:g} s after {self._name}"
        message += "" if self._saves else ", and the job had saved nothing since the signal"
        actors = [history.roster.actor(first.id)]
        finding = Finding(kind=GRACE_OUTLASTED.name, message=message, job=event.job, source=self._place(first))
        finding.ranks, finding.nodes, finding.time = ranks_of(actors), nodes_of(actors), event.time
        finding.path = next(map(history.shorten, self._unfinished(first)), None)
        if handler := self._handlers(first).get(getattr(signal, self._name)):
            finding.evidence.append(f"its handler is {handler.function}, set{at(history.source(handler.stack))}")
        others = [each for each in late if each is not first and is_python(each)]
        finding.evidence += [f"{self._who(each)} {self._doing(each)}" for each in others[:4]]
        is_deadlocked = any(map(self._handles, late)) and all(self._call(each) for each in late if is_python(each))
        finding.fix = _LET_THE_TRAP_RUN if first in shells else _AGREE_FIRST if is_deadlocked else _SAVE_SOONER
        return finding

    def _errors(self) -> list[Note]:
        """An exception of a handler's own is often the reason why it saved nothing."""
        history, event = self._history, self._event
        raised: list[Raised] = [each for name in event.handlers if (each := self._processes[name].raised)]
        for each in sorted(raised, key=lambda each: each.time):
            is_own = each.type != "KeyboardInterrupt" and not LOST_PEER.search(each.message)
            if is_own and not self._saves:
                message = (
                    f"after {self._name}, {history.actor(each)} raised {describe_exception(history, each)}, and "
                    "the job saved nothing"
                )
                return [Note(kind="preemption", message=message, job=event.job, ranks=ranks_of([history.actor(each)]))]
        return []

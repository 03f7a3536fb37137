"""The processes that failed in a job, each told apart as a cause or as a victim."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal

from distlab.history import error_messages, hidden_failures
from distlab.history.batch_scripts import is_handled, is_python, is_script, is_started_by
from distlab.history.coverage import losses, was_recorded
from distlab.history.error_messages import BROKEN_PIPE, CONNECTION_LOST, LOST_PEER, NO_SUCH_FILE, PORT_TAKEN
from distlab.history.history import History
from distlab.history.roster import Actor, Process
from distlab.protocol.events import (
    BatchLaunch,
    Caught,
    ConnectionBroke,
    Dialled,
    FaultFired,
    Lines,
    Listened,
    Quitting,
    Raised,
    Stack,
)

_CHILD_FAILURE_S = 10
_CHILD_FAILED = "CalledProcessError"
_CLEANING_UP_S = 5
_LAST_LINES = 6


Cause = Literal["own", "fault", "lost-peer", "secondary"]
"""A failure is secondary if it comes from a launcher's signal, or only passes on that of a child or of another rank."""


@dataclass(frozen=True)
class FailedProcess:
    history: History = field(repr=False, compare=False)
    process: Process
    actor: Actor
    time: float
    cause: Cause
    raised: Raised | None
    fault: FaultFired | None = None
    quitting: Quitting | None = None
    """If it raised nothing: the call by which it exited."""
    caught: Caught | None = None
    """If it raised nothing: the exception that it had just caught."""
    is_behind_a_shell: bool = False
    """The rank's shell did not pass its status on."""

    @property
    def exception(self) -> Raised | None:
        return self.raised or self.caught

    @property
    def stack(self) -> Stack:
        event = self.exception or self.quitting
        return event.stack if event else []

    @property
    def errors(self) -> list[str]:
        """Its exception with those behind it or, if it had none, its last lines."""
        return self._with_output(error_messages.chain_of(self.exception) if self.exception else [])

    def _with_output(self, chain: list[str]) -> list[str]:
        output = self.process.exit.last_output if self.process.exit else []
        if self.raised is None:
            return [*output, *chain]
        # This exception says only that a child failed. What the child printed says why.
        printed = takewhile(lambda line: "Traceback" not in line, output if self.raised.type == _CHILD_FAILED else [])
        return [*chain, *list(printed)[-3:]]

    @property
    def last_errors(self) -> list[str]:
        return self.errors if self.raised else self.errors[-_LAST_LINES:]

    @property
    def library_errors(self) -> list[str]:
        """The last errors, less what the job wrote into its own exceptions or gave to `sys.exit`."""
        chain = error_messages.without_own_words(self.history, self.exception) if self.exception else []
        if self.raised:
            return self._with_output(chain)
        if self.caught:
            return chain
        own = self.quitting.message.splitlines() if self.quitting and self._has_quit_itself else []
        return [line for line in self.last_errors if line not in own]

    @property
    def _has_quit_itself(self) -> bool:
        return bool(self.quitting and self.quitting.stack and self.history.is_user_code(self.quitting.stack[-1][0]))

    @property
    def is_own_choice(self) -> bool:
        """Whether it stopped at a `raise`, an `assert` or an exit of the job's, whose words then say nothing."""
        return error_messages.is_jobs_own(self.history, self.raised) if self.raised else self._has_quit_itself

    @property
    def deciding_lines(self) -> list[Lines] | None:
        """The lines that made it stop by its own choice. None if they are unknown."""
        stop = self.raised or self.quitting
        return stop.decided_by if stop and self.is_own_choice else None

    def was_decided_at(self, stack: Stack) -> bool:
        """Whether it stopped on the outcome of the call that had this stack."""
        lines = self.deciding_lines or []
        return any(file == at and first <= line <= last for file, first, last in lines for at, line, _ in stack)

    @property
    def lacks_a_file(self) -> bool:
        """Whether a path in its errors may be one that it did not find."""
        return self.says(NO_SUCH_FILE) or self.is_own_choice

    @property
    def is_of_the_network(self) -> bool:
        return any(map(self.says, (error_messages.NO_SUCH_NAME, error_messages.NO_ROUTE, error_messages.NO_CONNECTION)))

    def says(self, pattern: re.Pattern[str]) -> bool:
        """Whether the system or a library said this."""
        return any(map(pattern.search, self.library_errors))

    def says_loosely(self, wordings: re.Pattern[str], fixed: re.Pattern[str]) -> bool:
        """Any of the ways in which libraries put it, unless the job may have printed the words before its own exit."""
        return self.says(fixed if self.is_own_choice and not self.exception else wordings)

    def describe(self) -> str:
        """What happened to it, as the rest of a sentence that starts with its name."""
        if self.fault:
            return f"was killed by the fault `{self.fault.kind}` on {self.fault.target}"
        if isinstance(self.raised, Caught):
            return f"went on after it caught {describe_exception(self.history, self.raised)}"
        if self.raised:
            thread = f"lost its thread {self.raised.thread}, which " if self.raised.thread else ""
            return f"{thread}raised {describe_exception(self.history, self.raised)}"
        status = (self.process.exit and self.process.exit.status) or 0
        if status < 0:
            name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
            return f"was killed by {name}"
        ending = f"exited with status {status}{' from the batch script' * is_script(self.process)}"
        return f"{ending} after it caught {describe_exception(self.history, self.caught)}" if self.caught else ending


def describe_exception(history: History, raised: Raised) -> str:
    source = history.source(raised.stack)
    line = next((each.strip() for each in raised.message.splitlines() if each.strip()), "")
    if cause := error_messages.WHY_NOT_LOADED.search(raised.message):
        line = f"Weights only load failed: {cause[1]}"
    return f"{raised.type}{f' at {source}' if source else ''}{f': {line[:300]}' if line else ''}"


def failed_processes(history: History, job: str, causes_only: bool = False) -> list[FailedProcess]:
    """The failures of each launch's last attempt, earliest first."""
    roster = history.roster
    principals = [each for each in roster.principals(job) if not (each.preemption or each.was_replaced)]
    last = {
        launch: roster.last_attempt(job, launch) for launch in {roster.actor(each.id).launch for each in principals}
    }
    # A driver outlives the attempts of its workers.
    has_pool = any(each.role == "worker" for each in principals)
    current = []
    for process in principals:
        actor = roster.actor(process.id)
        is_current = has_pool or process.role in ("starter", "launcher") or actor.attempt == last[actor.launch]
        if is_current and not process.is_pooled:
            current.append(process)
    failed = [each for each in current if history.has_failed(each) or history.was_killed(each)]
    failed = [each for each in failed if not is_handled(history, each)]
    found = [_examine(history, process, failed) for process in failed]
    found = sorted(found + _hidden(history, job, current, found), key=lambda each: each.time)
    found = [_in_the_worker(history, each) for each in found] if has_pool or history.of(BatchLaunch) else found
    return [each for each in found if each.cause != "secondary"] if causes_only else found


def _hidden(history: History, job: str, principals: list[Process], shown: list[FailedProcess]) -> list[FailedProcess]:
    """The failures of those ranks that show none of their own."""
    programs = hidden_failures.programs_of_shells(history, job)
    ranks = [each for each in principals if each.role != "launcher"]
    failed, found = [each.process for each in shown], []
    for shell in (each for each in ranks if not any(each in other.lineage() for other in failed)):
        if program := hidden_failures.crash_behind(history, programs.get(shell, [])):
            found.append(replace(_examine(history, program, failed), is_behind_a_shell=True))
    at_work = {*ranks, *(program for shell in ranks for program in programs.get(shell, []))}
    # Beside a failure that ended a rank, a dead thread is only evidence.
    has_cause = any(each.cause == "own" and each.actor.role != "launcher" for each in shown + found)
    for thread in [] if has_cause else hidden_failures.dead_threads(history, job):
        failure = _by_exception(history, thread)
        if failure.process in at_work and hidden_failures.was_needed(history, thread):
            # A thread that talks to a service may end when that does, or for want of the internet.
            if failure.cause == "own" and not (failure.is_of_the_network and not thread.is_daemon):
                found.append(failure)
    has_any = {each.actor for each in shown + found if each.cause != "secondary"}
    for process, loss in hidden_failures.swallowed_losses(history, job).items():
        if process in at_work and process not in failed and history.actor(loss) not in has_any:
            found.append(_by_exception(history, loss))
    return found


def _by_exception(history: History, raised: Raised) -> FailedProcess:
    process = history.roster.processes[raised.process]
    failure = FailedProcess(history, process, history.actor(raised), raised.time, "own", raised)
    return replace(failure, cause=_cause_by_its_errors(history, failure))


def _in_the_worker(history: History, driver: FailedProcess) -> FailedProcess:
    """A driver, or a job's submitter, fails with a copy of the exception that one of its tasks or actors raised."""
    text, originals = "\n".join(driver.errors), []
    for event in history.of(Raised):
        process = history.roster.processes[event.process]
        is_quoted = event.time <= driver.time and event.type in text and event.message[:200] in text
        is_its = (process.is_pooled and driver.raised) or (
            not event.fatal and is_started_by(history, process, driver.process)
        )
        if is_quoted and process.job == driver.actor.job and is_its:
            originals.append(_by_exception(history, event))
    # Earlier ones were retried or handled.
    return max(originals, key=lambda each: (each.cause == "own", each.time), default=driver)


def _cause_by_its_errors(history: History, failure: FailedProcess) -> Cause:
    if (ranks := error_messages.ranks_at_fault(failure.library_errors)) is not None:
        return "own" if failure.actor.rank in ranks else "secondary"
    # torch raises the same DistNetworkError for a lost peer and for a port that it cannot bind.
    if failure.says(PORT_TAKEN):
        return "own"
    if failure.says(LOST_PEER):
        return "lost-peer"
    if failure.says(BROKEN_PIPE) and was_recorded(history, ConnectionBroke):
        if any(history.actor(each) == failure.actor for each in history.of(ConnectionBroke)):
            return "lost-peer" if _had_own_connection(history, failure.actor) else "own"
    elif failure.says(BROKEN_PIPE) and _had_own_connection(history, failure.actor):
        return "lost-peer"
    return "lost-peer" if failure.says(CONNECTION_LOST) and _had_own_connection(history, failure.actor) else "own"


def _had_own_connection(history: History, actor: Actor) -> bool:
    """Whether it may have talked to another rank or job through something other than `torch.distributed`."""
    if not was_recorded(history, Dialled) or losses(history, [Dialled]):
        return True
    listeners: dict[int, set[Actor]] = defaultdict(set)
    for each in history.of(Listened):
        if not any("/torch/distributed/" in frame[0] for frame in each.stack[-3:]):
            listeners[each.port].add(history.actor(each))
    for dial in history.of(Dialled):
        ends = {history.actor(dial), *listeners[dial.port]}
        if actor in ends and (len(ends) > 1 or dial.outcome == "refused"):
            return True
    return False


def _examine(history: History, process: Process, failed: list[Process]) -> FailedProcess:
    actor, exit_ = history.roster.actor(process.id), process.exit
    if fault := history.was_killed(process):
        cause: Cause = "fault" if actor.role == "rank" else "secondary"
        return FailedProcess(history, process, actor, fault.time, cause, None, fault)
    raised = process.raised or _childs_exception(history, process, actor)
    failure = FailedProcess(history, process, actor, raised.time if raised else process.ended, "own", raised)
    failure = failure if raised else _with_its_exit(history, failure)
    below = [other for other in failed if other is not process and process in other.lineage()]
    below += [other for other in failed if is_started_by(history, other, process)]
    sender = history.roster.processes.get((exit_ and exit_.signalled_by) or "")
    is_only_a_signal = raised is None or raised.type in ("KeyboardInterrupt", "SignalException")
    is_signalled = is_only_a_signal and sender is not None and process not in sender.lineage()
    if is_signalled or (below and not (process.joining and process.raised)):
        return replace(failure, cause="secondary")
    return replace(failure, cause=_cause_by_its_errors(history, failure))


def _with_its_exit(history: History, failure: FailedProcess) -> FailedProcess:
    """Adds the call by which a process or its child exited, and the exception that it had caught just before."""
    process = failure.process
    status = (process.exit and process.exit.status) or 0

    def is_its(event: Caught | Quitting) -> bool:
        other = history.roster.processes[event.process]
        is_its_program = not is_python(process) and process in other.lineage() and history.actor(event) == failure.actor
        return other is process or (is_its_program and other.exit is not None and other.exit.status == status)

    if status <= 0:
        return failure
    quitting = next((each for each in history.of(Quitting)[::-1] if each.status == status and is_its(each)), None)
    time = quitting.time if quitting else failure.time
    recent = [each for each in history.of(Caught) if 0 <= time - each.time < _CLEANING_UP_S and is_its(each)]
    recent = [x for x in recent if x.how != "lookup" and (x.how == "call" or history.user_frame(x.stack))]
    return replace(failure, time=time, quitting=quitting, caught=recent[-1] if recent else None)


def _childs_exception(history: History, process: Process, actor: Actor) -> Raised | None:
    """A rank that is a shell script, or a script that only starts others, fails by its child's exception."""
    if process.exit is None or (process.exit.status or 0) < 0 or process.joining:
        return None
    candidates = [
        event
        for event in history.of(Raised)
        if event.fatal and process.ended - _CHILD_FAILURE_S < event.time <= process.ended
        if process in history.roster.processes[event.process].lineage() and history.actor(event) == actor
    ]
    return candidates[-1] if candidates else None

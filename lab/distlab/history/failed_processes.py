"""The processes that failed in a job, each told apart as a cause or as a victim."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from distlab.history.batch_scripts import is_handled, is_script, is_started_by
from distlab.history.coverage import losses, was_recorded
from distlab.history.history import History
from distlab.history.roster import Actor, Process
from distlab.protocol.events import ConnectionBroke, Dialled, FaultFired, Listened, Raised

# What gloo, NCCL and torch's stores say when a peer has gone.
_LOST_PEER = re.compile(
    r"Connection closed by (remote )?peer|Connection was likely closed"
    r"|DistNetworkError|DistStoreError|Rendezvous(Connection|Timeout|Closed)Error|failed to recv, got 0 bytes"
    r"|Timed out waiting \d+ms|Application timeout caused pair closure|connectFullMesh failed|Socket Timeout"
    r"|pair\.cc:\d+\] (Read|Write|writev|connect|Connection|Socket)|failed to pass monitoredBarrier"
    r"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
# The system says these of any pipe or socket, so only the history can tell whether a peer was at the other end.
_BROKEN_PIPE = re.compile(r"Broken pipe|BrokenPipeError")
_CONNECTION_LOST = re.compile(
    r"Connection (reset by (remote )?peer|refused)|Connection(Reset|Refused|Aborted)Error|RemoteDisconnected",
    re.IGNORECASE,
)
# torch raises the same DistNetworkError for a lost peer and for a port that it cannot bind.
_PORT_TAKEN = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)
_NO_SUCH_FILE = re.compile(
    r"no such file|FileNotFound|not found|n[o']t (be )?(find|found|exist|open|load)|unable to (open|find)|missing",
    re.IGNORECASE,
)
_CHILD_FAILURE_S = 10
_CHILD_FAILED = "CalledProcessError"


Cause = Literal["own", "fault", "lost-peer", "secondary"]
"""A failure is secondary if it comes from a launcher's signal, or is that of a parent which follows its child."""


@dataclass(frozen=True)
class FailedProcess:
    process: Process
    actor: Actor
    time: float
    cause: Cause
    raised: Raised | None
    fault: FaultFired | None = None

    @property
    def errors(self) -> list[str]:
        """Its exception with those behind it or, if it had none, its last lines."""
        output = self.process.exit.last_output if self.process.exit else []
        if self.raised is None:
            return output
        # This exception says only that a child failed. What the child printed says why.
        printed = takewhile(lambda line: "Traceback" not in line, output if self.raised.type == _CHILD_FAILED else [])
        return [f"{self.raised.type}: {self.raised.message}", *self.raised.causes, *list(printed)[-3:]]

    @property
    def lacks_a_file(self) -> bool:
        return self.says(_NO_SUCH_FILE)

    def says(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self.errors if self.raised else self.errors[-6:]))

    def describe(self, history: History) -> str:
        """What happened to it, as the rest of a sentence that starts with its name."""
        if self.fault:
            return f"was killed by the fault `{self.fault.kind}` on {self.fault.target}"
        if self.raised:
            source = history.source(self.raised.stack)
            line = next((each.strip() for each in self.raised.message.splitlines() if each.strip()), "")
            return f"raised {self.raised.type}{f' at {source}' if source else ''}{f': {line[:300]}' if line else ''}"
        status = (self.process.exit and self.process.exit.status) or 0
        if status < 0:
            return (
                f"was killed by {next((each.name for each in signal.Signals if each == -status), f'signal {-status}')}"
            )
        return f"exited with status {status}{' from the batch script' * is_script(self.process)}"


def failed_processes(history: History, job: str, causes_only: bool = False) -> list[FailedProcess]:
    """The failures of each launch's last attempt, earliest first."""
    roster = history.roster
    principals = roster.principals(job)
    last = {
        launch: roster.last_attempt(job, launch) for launch in {roster.actor(each.id).launch for each in principals}
    }
    # A driver outlives the attempts of its workers.
    has_pool = any(each.role == "worker" for each in principals)
    failed = []
    for process in principals:
        actor = roster.actor(process.id)
        is_current = has_pool or process.role in ("starter", "launcher") or actor.attempt == last[actor.launch]
        if is_current and not process.is_pooled and (history.has_failed(process) or history.was_killed(process)):
            failed.append(process)
    failed = [each for each in failed if not is_handled(history, each)]
    found = sorted((_examine(history, process, failed) for process in failed), key=lambda each: each.time)
    found = [_in_the_worker(history, each) for each in found] if has_pool else found
    return [each for each in found if each.cause != "secondary"] if causes_only else found


def _in_the_worker(history: History, driver: FailedProcess) -> FailedProcess:
    """A driver fails with a copy of the exception that one of its tasks or actors raised."""
    text, originals = "\n".join(driver.errors), []
    for event in history.of(Raised) if driver.raised else []:
        process = history.roster.processes[event.process]
        is_quoted = event.time <= driver.time and event.type in text and event.message[:200] in text
        if is_quoted and process.job == driver.actor.job and process.is_pooled:
            worker = FailedProcess(process, history.actor(event), event.time, "own", event)
            originals.append(replace(worker, cause=_cause_by_its_errors(history, worker)))
    # Earlier ones were retried or handled.
    return max(originals, key=lambda each: (each.cause == "own", each.time), default=driver)


def _cause_by_its_errors(history: History, failure: FailedProcess) -> Cause:
    if failure.says(_PORT_TAKEN):
        return "own"
    if failure.says(_LOST_PEER):
        return "lost-peer"
    if failure.says(_BROKEN_PIPE) and was_recorded(history, ConnectionBroke):
        if any(history.actor(each) == failure.actor for each in history.of(ConnectionBroke)):
            return "lost-peer" if _had_own_connection(history, failure.actor) else "own"
    elif failure.says(_BROKEN_PIPE) and _had_own_connection(history, failure.actor):
        return "lost-peer"
    return "lost-peer" if failure.says(_CONNECTION_LOST) and _had_own_connection(history, failure.actor) else "own"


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
        return FailedProcess(process, actor, fault.time, "fault" if actor.role == "rank" else "secondary", None, fault)
    raised = process.raised or _childs_exception(history, process, actor)
    failure = FailedProcess(process, actor, raised.time if raised else process.ended, "own", raised)
    below = [other for other in failed if other is not process and process in other.lineage()]
    below += [other for other in failed if is_started_by(history, other, process)]
    sender = history.roster.processes.get((exit_ and exit_.signalled_by) or "")
    is_only_a_signal = raised is None or raised.type in ("KeyboardInterrupt", "SignalException")
    is_signalled = is_only_a_signal and sender is not None and process not in sender.lineage()
    if is_signalled or (below and not (process.joining and process.raised)):
        cause: Cause = "secondary"
    else:
        cause = _cause_by_its_errors(history, failure)
    return FailedProcess(process, actor, failure.time, cause, raised)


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

"""Failures that no rank's exit status shows: behind a shell, in a thread, or swallowed by the job."""

from __future__ import annotations

import math
import signal
from collections import defaultdict
from itertools import takewhile

from distlab.history.batch_scripts import is_python, is_slurms
from distlab.history.error_messages import LOST_PEER, TIMED_OUT
from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.events import Caught, Dialled, FaultFired, Listened, Raised, Snapshot

_BETWEEN_THREADS = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py")


def programs_of_shells(history: History, job: str) -> dict[Process, list[Process]]:
    """For each rank that is a shell or the like, the Python programs that it started, oldest first."""
    programs: dict[Process, list[Process]] = defaultdict(list)
    for process in history.roster.processes.values():
        if process.job == job and process.identity is None and process.parent and is_python(process):
            shells = takewhile(lambda each: not is_python(each), process.lineage()[1:])
            if (shell := next((each for each in shells if each.identity), None)) and shell.role in ("rank", "starter"):
                programs[shell].append(process)
    return programs


def crash_behind(history: History, programs: list[Process]) -> Process | None:
    """The program that did a rank's work and failed, though its shell did not, as in `python train.py | tee log`.

    A probe for a library, an optional step and a try that was repeated may all fail.
    """
    for place, program in enumerate(programs):
        later = programs[place + 1 :]
        is_repeated = any(each.argv[:3] == program.argv[:3] and each.started > program.ended for each in later)
        if program.joining or is_slurms(program) or is_repeated or not _ended_by_itself_badly(history, program):
            continue
        has_crashed = bool(program.raised or (program.exit and (program.exit.status or 0) < 0))
        is_the_only_one = all(map(history.has_failed, programs)) and program.argv[1:2] != ["-c"]
        is_piped = not later and _is_piped(history, program)
        may_be_the_work = is_piped or (has_crashed and is_the_only_one)
        if _has_met_a_peer(history, program) or (may_be_the_work and not _came_before_the_work(history, program)):
            return program
    return None


def _came_before_the_work(history: History, program: Process) -> bool:
    """Whether its shell went on to start a launcher, or a program of any language that met a peer."""
    shell = next(each for each in program.lineage() if each.identity)
    later = (each for each in history.roster.processes.values() if each.started > program.ended)
    return any(each.identity or _has_met_a_peer(history, each) for each in later if shell in each.lineage())


def _ended_by_itself_badly(history: History, program: Process) -> bool:
    exit_ = program.exit
    was_cut_off = (program.raised and program.raised.type == "BrokenPipeError") or (
        exit_ and (exit_.signalled_by or exit_.status == -signal.SIGPIPE)
    )
    return history.has_failed(program) and not was_cut_off


def _is_piped(history: History, program: Process) -> bool:
    """A shell starts all the commands of a pipeline at once, and has the status of the last."""
    others = (each for each in history.roster.processes.values() if each.parent in program.lineage()[1:3])
    return any(program.started < each.started < program.ended and _is_a_filter(each) for each in others)


def _is_a_filter(process: Process) -> bool:
    return "".join(process.argv[:1]).rpartition("/")[2] in ("tee", "cat", "grep", "sed", "awk", "ts", "tail", "gzip")


def _has_met_a_peer(history: History, program: Process) -> bool:
    actor = history.roster.actor(program.id)
    listeners = defaultdict(list)
    for each in history.of(Listened):
        listeners[each.node, each.port].append(each)
    for dial in (each for each in history.of(Dialled) if each.outcome == "connected"):
        for listener in listeners[history.node_at(dial.address) or dial.node, dial.port]:
            ends = {history.actor(dial), history.actor(listener)}
            is_between_ranks = len(ends) == 2 and all(each.job == actor.job for each in ends)
            if is_between_ranks and program.id in (dial.process, listener.process):
                return True
    return False


def dead_threads(history: History, job: str) -> list[Raised]:
    """The exceptions that ended a thread which ran the job's code, while the job ran."""
    return [
        each
        for each in history.of(Raised)
        if each.thread is not None and history.user_frame(each.stack) and _is_of_running(history, job, each)
    ]


def was_needed(history: History, thread: Raised) -> bool:
    """Python waits for a thread that is no daemon. So did the job, if it got stuck waiting for its threads."""
    ending = history.ending(history.actor(thread).job)
    if not thread.is_daemon or ending is None or not ending.is_stuck:
        return not thread.is_daemon
    snapshot = next((each for each in history.of(Snapshot) if each.process == thread.process), None)
    frames = [frame[0] for frame in reversed(snapshot.stack)] if snapshot else []
    waiting = list(takewhile(lambda file: file.endswith(_BETWEEN_THREADS), frames))
    return 0 < len(waiting) < len(frames) and history.is_user_code(frames[len(waiting)])


def failed_calls(history: History, job: str) -> list[Caught]:
    """The calls of a process group that lost a peer or timed out, while the job ran."""
    return [
        each
        for each in history.of(Caught)
        if each.how == "call" and LOST_PEER.search(each.message) and _is_of_running(history, job, each)
    ]


def swallowed_losses(history: History, job: str) -> dict[Process, Caught]:
    """Each process's first lost peer that nothing but the peer's own leaving explains, and that it never made good.

    gloo closes its connections when a call times out, and a job that catches that has planned for it.
    """
    calls = failed_calls(history, job)
    excuses = [each.time for each in history.of(FaultFired) if each.kind != "preempt"]
    excuses += [x.time for x in calls if TIMED_OUT.search(x.message)]
    # The peer of a call that timed out may be the first to tell.
    excused_from = min(excuses, default=math.inf) - 1
    losses: dict[Process, Caught] = {}
    for call in (each for each in calls if each.time < excused_from):
        process = history.roster.processes[call.process]
        if process.joined is None or process.joined.time < call.time:
            losses.setdefault(process, call)
    return losses


def _is_of_running(history: History, job: str, event: Raised) -> bool:
    ending = history.ending(job)
    process = history.roster.processes[event.process]
    return process.job == job and not process.preemption and (ending is None or event.time <= ending.time)

"""Failures that come from a port being taken."""

from __future__ import annotations

import re

from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.world import launched_twice
from distlab.checks.naming_ranks import at
from distlab.history.error_messages import PORT_TAKEN
from distlab.history.result import Finding
from distlab.protocol.events import Bound, Dialled, Listened, Rendezvous

# Each library has its own words for this. They count only after a bind that did fail.
_IN_USE = r"EADDRINUSE|Errno 98|in use|\bbind|\b{port}\b"
_PROMPT_EXIT_S = 2
_HOLDERS = {
    "busy-ports": "the condition busy-ports holds it",
    "port-thief": "the condition port-thief took it",
    "TIME_WAIT": "closed connections still hold it in TIME_WAIT",
}


def port_taken(failed: FailedJob) -> Finding | None:
    """`port-race` or `port-in-use`, for a bind that the job did not recover from."""
    history = failed.history
    fatal = [event for event in history.of(Bound) if event.error == "EADDRINUSE" and _was_fatal(failed, event)]
    if not fatal:
        return None
    bind = next((event for event in fatal if event.probed_by), fatal[0])
    binder, source = history.actor(bind), history.source(bind.stack)
    holder = _HOLDERS.get(bind.holder or "", "another process holds it")
    if process := history.roster.processes.get(bind.holder or ""):
        owner = history.roster.actor(process.id)
        holder = f"{owner}{'' if owner.job == failed.job else f' of the job {owner.job}'} holds it"
    message = f"{binder} could not bind port {bind.port}{at(source) if binder.role != 'launcher' else ''}: {holder}"
    binders = [history.actor(event) for event in fatal if event.port == bind.port]
    details = {"port": bind.port, "source": source if binder.role != "launcher" else None, "time": bind.time}
    probe = next(
        (e for e in history.of(Bound) if e.process == bind.probed_by and e.port == bind.port and not e.error),
        None,
    )
    if probe and not _has_served(failed, probe, bind):
        evidence = [f"{history.actor(probe)} had found it free{at(history.source(probe.stack))}, and let it go"]
        fix = "bind port 0 and keep that socket open, then tell the peers which port it got"
        return failed.finding("port-race", message, binders, evidence=evidence, fix=fix, **details)
    return failed.finding("port-in-use", message, binders, fix=_fix(failed, bind), **details)


def _fix(failed: FailedJob, bind: Bound) -> str:
    history, binder = failed.history, failed.history.actor(bind)
    if bind.holder == "TIME_WAIT":
        return "set SO_REUSEADDR before binding, in any test of the port too"
    is_the_masters = binder.role == "launcher" or any(
        (each.process, each.port) == (bind.process, bind.port) for each in history.of(Rendezvous)
    )
    how = ", for example through MASTER_PORT" * is_the_masters
    if bind.holder not in history.roster.processes:
        return f"let the port be chosen from outside{how}, or bind port 0 and tell the peers which one it got"
    holder = history.roster.actor(bind.holder)
    if holder.job != binder.job:
        return f"give each job its own port{how}"
    if binder.role == "launcher" and (fix := launched_twice(history, history.roster.processes[bind.process])):
        return fix
    if (holder.launch, holder.attempt) != (binder.launch, binder.attempt):
        return f"end the process that still holds it before this one starts, or give each its own port{how}"
    if holder == binder and bind.holder == bind.process:
        return "close the first socket before the second is bound, or keep using the first"
    if is_the_masters:
        return "only rank 0 may host the store: give each process its own global rank, and all of them the same port"
    return "let one rank of each node serve it, or give each its own port, for example by adding LOCAL_RANK"


def _has_served(failed: FailedJob, earlier: Bound, bind: Bound) -> bool:
    """A server that had clients was no test of the port. The agent sees them only under `port-thief`."""
    history = failed.history
    return bind.holder == "TIME_WAIT" or any(
        (dial.port, dial.outcome) == (bind.port, "connected")
        and earlier.time < dial.time < history.roster.processes[earlier.process].ended < bind.time
        and (history.node_at(dial.address) or dial.node) == bind.node
        for dial in history.of(Dialled)
    )


def _was_fatal(failed: FailedJob, bind: Bound) -> bool:
    history, actor = failed.history, failed.history.actor(bind)
    has_recovered = any(
        each.time > bind.time and history.actor(each) == actor and (each.requested or each.process == bind.process)
        for each in history.of(Listened)
    )
    blamed = re.compile(_IN_USE.format(port=bind.port), re.IGNORECASE)
    for failure in failed.failures:
        if failure.actor == actor and failure.time >= bind.time and failure.cause != "fault":
            is_prompt = failure.raised is None and failure.time - bind.time < _PROMPT_EXIT_S and not has_recovered
            is_prompt &= failure.deciding_lines is None or not history.user_frame(bind.stack)
            is_first_enough = failure in failed.suspects or failed.first is None or failed.first.cause != "own"
            names_it = failure.says_loosely(blamed, PORT_TAKEN) and not (
                has_recovered and not failure.says(re.compile("in use"))
            )
            names_it |= failure.was_decided_at(bind.stack) and not has_recovered
            if (names_it or (is_prompt and failure.cause == "own")) and (is_first_enough or names_it):
                return True
    if has_recovered or actor.job != failed.job or (failed.first and failed.first.cause in ("own", "fault")):
        return False
    # A server thread died of it, and the others waited in vain or talked to the wrong holder.
    return failed.is_stuck and not any(each.joined for each in history.ranks_of(failed.job))

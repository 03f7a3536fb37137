"""Failures that come from a port being taken."""

from __future__ import annotations

import re

from distlab.checks.culprits import at
from distlab.checks.wreck import Wreck
from distlab.history.events import Bound, Dialled, Listened
from distlab.history.result import Finding

_IN_USE = r"already in use|EADDRINUSE|Errno 98|in use|\bbind|\b{port}\b"
_PROMPT_EXIT_S = 2
_HOLDERS = {
    "busy-ports": "the condition busy-ports holds it",
    "port-thief": "the condition port-thief took it",
    "TIME_WAIT": "closed connections still hold it in TIME_WAIT",
}


def port_taken(wreck: Wreck) -> Finding | None:
    """`port-race` or `port-in-use`, for a bind that the job did not recover from."""
    history = wreck.history
    fatal = [event for event in history.of(Bound) if event.error == "EADDRINUSE" and _was_fatal(wreck, event)]
    if not fatal:
        return None
    bind = next((event for event in fatal if event.probed_by), fatal[0])
    binder, source = history.actor(bind), history.source(bind.stack)
    holder = _HOLDERS.get(bind.holder or "", "another process holds it")
    if process := history.roster.processes.get(bind.holder or ""):
        owner = history.roster.actor(process.id)
        holder = f"{owner}{'' if owner.job == wreck.job else f' of the job {owner.job}'} holds it"
    message = f"{binder} could not bind port {bind.port}{at(source) if binder.role != 'launcher' else ''}: {holder}"
    binders = [history.actor(event) for event in fatal if event.port == bind.port]
    details = {"port": bind.port, "source": source if binder.role != "launcher" else None, "time": bind.time}
    probe = next(
        (e for e in history.of(Bound) if e.process == bind.probed_by and e.port == bind.port and not e.error),
        None,
    )
    if probe and not _has_served(wreck, probe, bind):
        evidence = [f"{history.actor(probe)} had found it free{at(history.source(probe.stack))}, and let it go"]
        fix = "bind port 0 and keep that socket open, then tell the peers which port it got"
        return wreck.finding("port-race", message, binders, evidence=evidence, fix=fix, **details)
    fix = "give each job and each rank of a node its own port, for example through MASTER_PORT"
    if bind.holder == "TIME_WAIT":
        fix = "set SO_REUSEADDR before binding, in any test of the port too"
    return wreck.finding("port-in-use", message, binders, fix=fix, **details)


def _has_served(wreck: Wreck, earlier: Bound, bind: Bound) -> bool:
    """A server that had clients was no test of the port. The agent sees them only under `port-thief`."""
    history = wreck.history
    return bind.holder == "TIME_WAIT" or any(
        (dial.port, dial.outcome) == (bind.port, "connected")
        and earlier.time < dial.time < history.roster.processes[earlier.process].ended < bind.time
        and (history.node_at(dial.address) or dial.node) == bind.node
        for dial in history.of(Dialled)
    )


def _was_fatal(wreck: Wreck, bind: Bound) -> bool:
    history, actor = wreck.history, wreck.history.actor(bind)
    has_recovered = any(
        each.time > bind.time and history.actor(each) == actor and (each.requested or each.process == bind.process)
        for each in history.of(Listened)
    )
    blamed = re.compile(_IN_USE.format(port=bind.port), re.IGNORECASE)
    for casualty in wreck.casualties:
        if casualty.actor == actor and casualty.time >= bind.time and casualty.cause != "fault":
            is_prompt = casualty.raised is None and casualty.time - bind.time < _PROMPT_EXIT_S and not has_recovered
            is_first_enough = casualty in wreck.suspects or wreck.first is None or wreck.first.cause != "own"
            names_it = casualty.says(blamed) and not (has_recovered and not casualty.says(re.compile("in use")))
            if (names_it or (is_prompt and casualty.cause == "own")) and (is_first_enough or names_it):
                return True
    if has_recovered or actor.job != wreck.job or (wreck.first and wreck.first.cause in ("own", "fault")):
        return False
    # A server thread died of it, and the others waited in vain or talked to the wrong holder.
    return wreck.is_stuck and not any(each.joined for each in history.ranks_of(wreck.job))

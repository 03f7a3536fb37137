"""Failures that come from one rank not reaching another."""

from __future__ import annotations

import ipaddress
import re
from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.naming_ranks import at, minority_ranks, ranks_of
from distlab.history.error_messages import NO_SUCH_NAME
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.addresses import endpoint
from distlab.protocol.events import Blocked, Caught, Dialled, Joined, Listened, LookupFailed, Rendezvous, Stack

# What a job says when its own loop of tries runs out. It counts only straight after a try that did fail, and only if
# the line of that try is unknown: it was another program's, or the run is an older one.
_GAVE_UP = re.compile(
    r"\b(could ?n[o']t|can ?not|can't|failed to|unable to) (connect|reach|download|resolve|fetch|contact)\b"
    r"|\b(connection|download) (to \S+ |of \S+ )?failed\b",
    re.IGNORECASE,
)
_GIVING_UP_S = 10.0
_PROMPT_FAILURE_S = 1.0
# Clients pause between their tries, and some once more before they give up.
_RETRYING_S = 60.0
_OUTCOMES = {
    "refused": "the connection was refused",
    "no-answer": "nothing answered",
    "no-route": "there is no route",
}
_FIXES = {
    "firewall": "open the ports that the job uses between its nodes; gloo and NCCL choose theirs at random",
    "nat": "put the listener on a node that can be dialled, or relay through one",
    "partition": "retry until the network heals, or restart from a checkpoint",
}


def _is_about(failed: FailedJob, failure: FailedProcess, event: Dialled | LookupFailed) -> bool:
    """Whether a failure's error is that of this look-up or dial, and not merely later than it."""
    host = event.name if isinstance(event, LookupFailed) else event.address
    is_inner = "." not in host if isinstance(event, LookupFailed) else is_inside(failed.history, host)
    place = f":{event.port}" if isinstance(event, Dialled) and is_inner else host
    is_recent = failure.time - event.time < _RETRYING_S
    # A node's bare name is in many messages, and a name such as "data" in many more.
    if (":" in place or "." in place) and re.search(rf"{re.escape(place)}\b", "\n".join(failure.last_errors)):
        return True
    if isinstance(event, LookupFailed) and failure.says(NO_SUCH_NAME):
        return True
    if (is_recent or is_inner) and failure.is_of_the_network:
        return True
    stack = _stack_of(failed.history, event)
    if failure.deciding_lines is not None and failed.history.user_frame(stack):
        return is_recent and failure.was_decided_at(stack)
    return says_it_gave_up(failure, event)


def says_it_gave_up(failure: FailedProcess, event: Dialled | LookupFailed) -> bool:
    return failure.time - event.time < _GIVING_UP_S and any(map(_GAVE_UP.search, failure.last_errors))


def _stack_of(history: History, event: Dialled | LookupFailed) -> Stack:
    if isinstance(event, Dialled):
        return event.stack
    errors = [each for each in history.of(Caught) if each.how == "lookup" and each.process == event.process]
    nearest = min(errors, key=lambda each: abs(each.time - event.time), default=None)
    return nearest.stack if nearest else []


def is_loopback(address: str) -> bool:
    if "*" in address:
        return False  # It was a secret.
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def is_inside(history: History, address: str) -> bool:
    run = history.run
    return is_loopback(address) or bool(history.node_at(address)) or address in run.dead_addresses.values()


def outside_dials(history: History) -> list[Dialled]:
    return [each for each in history.of(Dialled) if not is_inside(history, each.address)]


def is_out_of_earshot(listener: Listened, dial: Dialled) -> bool:
    """Whether the two are of different families. One that listens on :: hears both."""
    return listener.address != "::" and (":" in listener.address) != (":" in dial.address)


def has_connected(history: History, job: str) -> bool:
    """Whether a rank reached a peer or a server. A helper of its own, or of its node's ranks alone, is neither."""
    if any((actor := history.actor(each)).job == job and actor.role != "launcher" for each in history.of(Joined)):
        return True
    has_one_node = sum(map(bool, history.planned_ranks(job).values())) == 1
    for dial in history.of(Dialled):
        dialler = history.actor(dial)
        if dial.outcome == "connected" and dialler.job == job and dialler.role != "launcher":
            if _target_node(history, dial) != dial.node:
                return True
            hosts = [history.actor(each) for each in _listeners(history, dial) if each.node == dial.node]
            if any(each.job != job or each.role != "rank" or (has_one_node and each != dialler) for each in hosts):
                return True
    return False


def is_to_blame(failed: FailedJob, event: Dialled | LookupFailed) -> bool:
    """Whether a failed dial or look-up can be why its rank failed or got stuck."""
    since = failed.troubled_since(event)
    if since is None or event.time > since + _PROMPT_FAILURE_S:
        return False
    failure = next((each for each in failed.suspects if each.time == since), None)
    if failure is None:
        return since - event.time < failed.scenario.hang_after + 10 or failed.ending.how == "timeout"
    is_silent = failure.exception is None and since - event.time < _PROMPT_FAILURE_S
    is_silent &= failure.deciding_lines is None or not failed.history.user_frame(_stack_of(failed.history, event))
    return failure.fault is None and (_is_about(failed, failure, event) or is_silent)


def failed_dials(failed: FailedJob) -> list[Dialled]:
    """Each rank's last try at each port inside the cluster, if it never got through there afterwards."""
    history = failed.history
    last: dict[tuple[object, str | None, int], Dialled] = {}
    for dial in history.of(Dialled):
        if is_inside(history, dial.address) and dial.time <= failed.ending.time + _PROMPT_FAILURE_S:
            last[history.actor(dial), _target_node(history, dial), dial.port] = dial
    # A rank that was offered several addresses for one port needs only one of them to work.
    reached = {(actor, port): dial.time for (actor, _, port), dial in last.items() if dial.outcome == "connected"}
    unanswered = [
        dial
        for (actor, _, port), dial in last.items()
        if dial.outcome != "connected" and reached.get((actor, port), -1) < dial.time
    ]
    unused = _ports_of_absent_services(history, failed.job)
    return [
        dial
        for dial in unanswered
        if _was_awaited(failed, dial) or (is_to_blame(failed, dial) and not _got_past(failed, dial))
        if not _listener_had_gone(history, dial) and (dial.node, dial.port) not in unused
    ]


def _ports_of_absent_services(history: History, job: str) -> set[tuple[str, int]]:
    """Each process of an older Ray keeps offering its metrics to an agent on its node, and gets by without one."""
    if not history.has_pool(job):
        return set()
    served = {each.port for each in history.of(Listened)}
    daemons = (each for each in history.of(Dialled) if history.actor(each).role == "launcher")
    return {(each.node, each.port) for each in daemons if is_loopback(each.address) and each.port not in served}


def _was_awaited(failed: FailedJob, dial: Dialled) -> bool:
    """Whether the first rank to fail gave up waiting, on that port, for a peer that was still trying."""
    history, first = failed.history, failed.first
    if first is None or first.cause != "own" or not first.raised or not first.is_of_the_network:
        return False
    is_trying = history.roster.processes[dial.process].ended > first.time and history.actor(dial) != first.actor
    return is_trying and any(
        history.actor(each) == first.actor and each.time < first.time for each in _listeners(history, dial)
    )


def _got_past(failed: FailedJob, dial: Dialled) -> bool:
    """A rank that has since joined its group, and waits in a collective, was not stopped by this dial."""
    joined = failed.history.roster.processes[dial.process].joined
    snapshot = next((each for each in failed.snapshots if each.process == dial.process), None)
    is_in_collective = snapshot is not None and snapshot.call is not None and "group" not in snapshot.call
    is_in_collective &= not _is_nccls(failed.history, dial)
    is_stale = failed.ending.time - dial.time > 3 and dial.outcome == "refused"
    has_failed = any(each.process.id == dial.process for each in failed.suspects)
    return not has_failed and ((joined is not None and is_in_collective) or (is_stale and joined is not None))


def _is_nccls(history: History, dial: Dialled) -> bool:
    """Real NCCL connects only within a collective, in the caller's thread or in one of its own."""
    joined = history.roster.processes[dial.process].joined
    if history.run.gpus != "real" or joined is None or joined.backend == "gloo":
        return False
    return not dial.stack or any("/torch/" in frame[0] for frame in dial.stack[-2:])


def _target_node(history: History, dial: Dialled) -> str | None:
    return dial.node if is_loopback(dial.address) else history.node_at(dial.address)


def _listeners(history: History, dial: Dialled) -> list[Listened]:
    return [each for each in history.of(Listened) if each.port == dial.port]


def _listener_had_gone(history: History, dial: Dialled) -> bool:
    """Then the question is why that process ended, and the refusal only follows from it."""
    node = _target_node(history, dial)
    if _earlier_attempts_listener(history, dial):
        return False
    return dial.outcome == "refused" and any(
        each.node == node and each.time < dial.time and (is_loopback(dial.address) or not _on_loopback(each))
        for each in _listeners(history, dial)
        if is_loopback(dial.address) or not is_out_of_earshot(each, dial)
    )


def _earlier_attempts_listener(history: History, dial: Dialled) -> Listened | None:
    """The kernel chose that port for a rank of an earlier attempt, so the dialler was given a stale address."""
    there = [each for each in _listeners(history, dial) if each.node == _target_node(history, dial)]
    if not there or there[-1].requested:
        return None
    old, new = history.actor(there[-1]), history.actor(dial)
    is_earlier = old.role == "rank" and (old.job, old.launch) == (new.job, new.launch) and old.attempt < new.attempt
    return there[-1] if is_earlier and history.roster.processes[there[-1].process].ended < dial.time else None


def _on_loopback(listener: Listened) -> bool:
    return "*" not in listener.address and ipaddress.ip_address(listener.address).is_loopback


def loopback_only(failed: FailedJob) -> Finding | None:
    history = failed.history
    for dial in failed_dials(failed):
        for listener in _listeners(history, dial):
            was_advertised = is_loopback(dial.address)
            is_bound_there = _on_loopback(listener) and (
                was_advertised or listener.node == history.node_at(dial.address)
            )
            if listener.node == dial.node or not (is_bound_there or was_advertised):
                continue
            binder, dialler, source = (
                history.actor(listener),
                history.actor(dial),
                history.source(listener.stack),
            )
            if is_bound_there:
                message = f"{binder} listens only on {endpoint(listener.address, listener.port)}{at(source)}"
                message += f", where {dialler} cannot reach it"
                fix = "listen on the node's own address or 0.0.0.0; for gloo, set GLOO_SOCKET_IFNAME"
            else:
                message = (
                    f"{dialler} looked for {binder} at {endpoint(dial.address, dial.port)}, which is its own loopback"
                )
                fix = "give peers the node's name or address, such as $MASTER_ADDR, and never localhost"
            evidence = [describe_dial(history, dial)]
            details = {
                "port": dial.port,
                "source": source,
                "evidence": evidence,
                "fix": fix,
                "time": dial.time,
            }
            return failed.finding("loopback-only", message, [binder], **details)
    return None


def describe_dial(history: History, dial: Dialled) -> str:
    node = history.node_at(dial.address)
    target = f"{node} ({dial.address}) port {dial.port}" if node else f"{endpoint(dial.address, dial.port)}"
    return f"{history.actor(dial)} dialled {target}{at(history.source(dial.stack))}, and {_OUTCOMES[dial.outcome]}"


def rendezvous_mismatch(failed: FailedJob) -> Finding | None:
    history = failed.history
    last = {event.process: event for event in history.of(Rendezvous) if failed.troubled_since(event) is not None}
    waiting = [event for event in last.values() if not history.roster.processes[event.process].joined]
    waiting = [event for event in waiting if history.actor(event).role == "rank"] or waiting
    if failed.first and failed.first.cause == "own" and not failed.first.is_of_the_network:
        return None
    places: dict[tuple[str, int], list[Rendezvous]] = defaultdict(list)
    for event in waiting:
        places[_host_node(history, event), event.port].append(event)
    if len(places) < 2:
        return None
    groups = {place: ranks_of(map(history.actor, events)) for place, events in places.items()}
    odd = minority_ranks(groups)
    culprits = [event for event in waiting if history.actor(event).rank in odd] or waiting
    parts = [
        f"{name_ranks(groups[place]) if groups[place] else history.actor(events[0])} "
        f"at {endpoint(events[0].host, place[1])}{f' on {place[0]}' * is_own_host(events[0].host)}"
        for place, events in sorted(places.items(), key=lambda item: len(item[1]))
    ]
    return failed.finding(
        "rendezvous-mismatch",
        f"the ranks wait for each other in different places: {'; '.join(parts[:6])}",
        [history.actor(event) for event in culprits],
        port=culprits[0].port,
        source=history.source(culprits[0].stack),
        fix="choose the address and the port once, before the ranks start, and give all of them the same",
    )


def is_own_host(host: str) -> bool:
    return host in ("localhost", "0.0.0.0", "::1", "::", "") or host.startswith("127.")


def _host_node(history: History, event: Rendezvous) -> str:
    return event.node if is_own_host(event.host) else history.node_at(event.host) or event.host


def unreachable(failed: FailedJob) -> Finding | None:
    history = failed.history
    lookups = [
        event
        for event in history.of(LookupFailed)
        if (event.name in history.run.addresses or "." not in event.name) and is_to_blame(failed, event)
    ]
    if lookups:
        dialler, name = history.actor(lookups[0]), lookups[0].name
        known = "has no entry on that node" if name in history.run.addresses else "is no node of this cluster"
        fix = "give peers an address instead of a name (for torchrun, --local-addr), or make the names resolve"
        diallers = [history.actor(each) for each in lookups if each.name == name]
        return failed.finding("unreachable", f"{dialler} could not resolve {name}, which {known}", diallers, fix=fix)
    dials = [dial for dial in failed_dials(failed) if not _host_is_absent(failed, dial)]
    if not dials:
        return None
    dial = min(dials, key=lambda each: _blocked_by(history, each) is None)
    why, fix = _why_unanswered(history, dial)
    diallers = [history.actor(each) for each in dials]
    details = {"port": dial.port, "source": history.source(dial.stack), "fix": fix, "time": dial.time}
    others = [describe_dial(history, each) for each in dials if each is not dial][:5]
    return failed.finding("unreachable", f"{describe_dial(history, dial)}: {why}", diallers, evidence=others, **details)


def _host_is_absent(failed: FailedJob, dial: Dialled) -> bool:
    """A refusal only follows from it if the rank that should have listened had ended or was merely slow."""
    history = failed.history
    hosts = [each for each in history.ranks_of(failed.job) if each.node == _target_node(history, dial)]
    is_rendezvous = any(each.process == dial.process and each.port == dial.port for each in history.of(Rendezvous))
    lowest = min(hosts, key=lambda each: history.roster.actor(each.id).rank or 0, default=None)
    if dial.outcome != "refused" or lowest is None or lowest.id == dial.process:
        return False
    if _earlier_attempts_listener(history, dial):
        return False
    has_left = lowest.exit is not None and lowest.exit.status == 0 and is_rendezvous
    is_slow = is_rendezvous and not any(each.joining for each in hosts) and failed.ending.how == "timeout"
    return has_left or is_slow or bool(history.was_killed(lowest))


def _blocked_by(history: History, dial: Dialled) -> str | None:
    blocks = (each for each in history.of(Blocked) if (each.destination, each.port) == (dial.address, dial.port))
    return next((each.cause for each in blocks), None)


def _why_unanswered(history: History, dial: Dialled) -> tuple[str, str]:
    if cause := _blocked_by(history, dial):
        return f"the {cause} dropped it", _FIXES[cause]
    if old := _earlier_attempts_listener(history, dial):
        return (
            f"that was the address of {history.actor(old)} before the restart",
            "give each attempt a fresh store or its own key prefix; for torchrun, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        )
    if owner := next((node for node, dead in history.run.dead_addresses.items() if dead == dial.address), None):
        why = f"that address is on {owner}'s first interface, which reaches no peer"
        return (
            why,
            "name the interface that reaches the peers, with GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME or --local-addr",
        )
    if elsewhere := next(
        (each for each in _listeners(history, dial) if each.node != _target_node(history, dial)), None
    ):
        return (
            f"{history.actor(elsewhere)} listens on that port instead",
            "dial the node on which the listener runs",
        )
    if not is_loopback(dial.address) and (local := next(filter(_on_loopback, _listeners(history, dial)), None)):
        why = f"{history.actor(local)} listens only on {endpoint(local.address, local.port)}"
        return why, "listen on the node's own address or 0.0.0.0"
    if any(each.time > dial.time for each in _listeners(history, dial)):
        return "its listener came up only later", "retry for a while: nodes do not start at the same moment"
    return "nothing listens there", "check the address and the port, and that the listener starts"

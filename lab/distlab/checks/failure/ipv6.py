"""Jobs that take IPv4 for granted, on nodes that have IPv6."""

from __future__ import annotations

import re
from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.failure.network import describe_dial, failed_dials, is_out_of_earshot, outside_dials
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.error_messages import NO_ROUTE, NO_SUCH_NAME
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.protocol.addresses import BARE_JOIN, IPV6_START, endpoint
from distlab.protocol.events import Caught, Dialled, Ipv4Sought, Listened, LookupFailed, Rendezvous, Stack
from distlab.protocol.stacks import is_import_machinery

_OTHER_FAMILY = re.compile(r"\[Errno -9\]|Address family for hostname not supported")
_GLOO_FAMILIES = re.compile(r"ss_family|[Aa]ddress family mismatch|Address family not supported by protocol")
# What is left of an address and its port once a URL's parser has cut them at the first colon.
_CUT_JOIN = re.compile(BARE_JOIN.replace(r"(?<!\[)fd00:", ""))
_JUST_BEFORE_S = 5.0
_RESOLVE = "use socket.getaddrinfo or socket.create_connection, which take either family, or pass the name on as it is"
_LISTEN = "listen on :: with IPV6_V6ONLY off, as socket.create_server(('', port), family=AF_INET6, dualstack_ipv6=True)"


def has_ipv6(history: History) -> bool:
    return bool(history.run.second_addresses) or _has_only_ipv6(history)


def _has_only_ipv6(history: History) -> bool:
    return any(":" in address for address in history.run.addresses.values())


def ipv4_assumed(failed: FailedJob) -> Finding | None:
    if not has_ipv6(failed.history):
        return None
    of_failures = (explain(failed, each) for each in failed.suspects for explain in _OF_A_FAILURE)
    return next(filter(None, of_failures), None) or _bound_to_ipv4(failed) or _still_seeking(failed)


def _bare_colon(failed: FailedJob, failure: FailedProcess) -> Finding | None:
    history, exception = failed.history, failure.exception
    said = next(filter(None, map(_CUT_JOIN.search, failure.library_errors)), None)
    is_of_parsing = failure.is_of_the_network or (exception is not None and exception.type == "ValueError")
    held = exception.bare_address if exception and is_of_parsing else None
    own = [each for each in history.of(LookupFailed) if each.process == failure.process.id]
    has_sought_a_piece = failure.is_of_the_network and any(each.name == IPV6_START.partition(":")[0] for each in own)
    if not (held or has_sought_a_piece or (said and f"[fd00:{said[0]}" not in "".join(failure.library_errors))):
        return None
    joined = held or (said and f"fd00:{said[0]}")
    source = history.source(failure.stack)
    message = f"{failure.actor} failed{at(source)} on an IPv6 address that was joined to its port with a bare colon"
    return failed.finding(
        "unreachable",
        message + (f": {joined}" if joined else ""),
        [failure.actor],
        source=source,
        evidence=[f"it {failure.describe()}"],
        fix="write an IPv6 address in brackets, as in [fd00::1]:29500, and split at the last colon; or keep them apart",
    )


def _asked_for_ipv4(failed: FailedJob, failure: FailedProcess) -> Finding | None:
    history = failed.history
    sought = [
        each
        for each in history.of(Ipv4Sought)
        if failure.process in history.roster.processes[each.process].lineage()
        if 0 <= failure.time - each.time < _JUST_BEFORE_S
    ]
    is_torchs = any(each.process == failure.process.id for each in history.of(Rendezvous)) and "gaierror" not in str(
        failure.errors
    )
    if not ((sought and failure.says(NO_SUCH_NAME) and not is_torchs) or failure.says(_OTHER_FAMILY)):
        return None
    return _no_ipv4_address(failed, sought[-1].name if sought else "a node", failure.process.id, failure.stack)


def _no_ipv4_address(failed: FailedJob, name: str, process: str, stack: Stack) -> Finding:
    actor, source = failed.history.roster.actor(process), failed.history.source(stack)
    message = (
        f"{actor} asked for the IPv4 address of {name}{at(source)}, as gethostbyname and AF_INET sockets do, "
        "and it has only an IPv6 one"
    )
    return failed.finding("unreachable", message, [actor], source=source, fix=_RESOLVE)


def _sought_an_ipv4_route(failed: FailedJob, failure: FailedProcess) -> Finding | None:
    """Programs learn their own address from the route of a UDP socket, which is no dial."""
    history = failed.history
    has_dialled = any(each.process == failure.process.id for each in outside_dials(history))
    if not _has_only_ipv6(history) or has_dialled or not failure.raised or not failure.says(NO_ROUTE):
        return None
    if any(each.process == failure.process.id for each in failed_dials(failed)):
        return None
    source = history.source(failure.stack)
    message = f"{failure.actor} asked for an IPv4 route{at(source)}, and the nodes have only IPv6"
    fix = "to learn a node's own address, look its name up with socket.getaddrinfo"
    return failed.finding("unreachable", message, [failure.actor], source=source, fix=fix)


def _mixed_families(failed: FailedJob, failure: FailedProcess) -> Finding | None:
    history = failed.history
    if not failure.says(_GLOO_FAMILIES):
        return None
    by_family: dict[str, list[Listened]] = defaultdict(list)
    for each in history.of(Listened):
        if history.actor(each).cohort == failure.actor.cohort and history.node_at(each.address):
            by_family["IPv6" if ":" in each.address else "IPv4"].append(each)
    if len(by_family) < 2:
        return None
    groups = {family: ranks_of(map(history.actor, listeners)) for family, listeners in by_family.items()}
    sides = " and ".join(f"{name_ranks(ranks)} on {family}" for family, ranks in sorted(groups.items()))
    return failed.finding(
        "unreachable",
        f"gloo cannot connect {sides}: each took the first address of its node's name",
        [history.actor(each) for each in by_family["IPv6"]],
        source=history.source(by_family["IPv6"][0].stack),
        fix="name the interface with GLOO_SOCKET_IFNAME, on which every node then takes its IPv4 address",
    )


_OF_A_FAILURE = (_bare_colon, _asked_for_ipv4, _mixed_families, _sought_an_ipv4_route)


def _bound_to_ipv4(failed: FailedJob) -> Finding | None:
    history = failed.history
    for dial in failed_dials(failed):
        there = [each for each in history.of(Listened) if each.port == dial.port]
        there = [
            each for each in there if each.node == history.node_at(dial.address) and not each.address.startswith("127.")
        ]
        if there and dial.outcome == "refused" and all(is_out_of_earshot(each, dial) for each in there):
            listener, source = there[-1], history.source(there[-1].stack)
            family, other = ("IPv6", "IPv4") if ":" in listener.address else ("IPv4", "IPv6")
            message = (
                f"{history.actor(listener)} listens on {endpoint(listener.address, listener.port)}{at(source)}, "
                f"which is {family} only, and {history.actor(dial)} dialled it over {other}"
            )
            details = {"port": dial.port, "source": source, "evidence": [describe_dial(history, dial)], "fix": _LISTEN}
            return failed.finding("unreachable", message, [history.actor(listener)], **details)
    return None


def _still_seeking(failed: FailedJob) -> Finding | None:
    """A loop that tries again on any OSError never gets past the look-up. torch's store tries both families."""
    history = failed.history
    torchs = {each.process for each in history.of(Rendezvous)}
    for event in reversed(history.of(Ipv4Sought)):
        since = failed.troubled_since(event)
        repeats = sum(each.process == event.process for each in history.of(Ipv4Sought))
        has_got_on = any(each.process == event.process and each.time > event.time for each in history.of(Dialled))
        if (
            since
            and since - event.time < _JUST_BEFORE_S
            and repeats > 1
            and event.process not in torchs
            and not has_got_on
        ):
            stacks = (each.stack for each in failed.snapshots if each.process == event.process)
            return _no_ipv4_address(
                failed, event.name, event.process, _lookup_stack(history, event) or next(stacks, [])
            )
    return None


def _lookup_stack(history: History, event: Ipv4Sought) -> Stack:
    errors = (each for each in history.of(Caught) if each.how == "lookup" and each.process == event.process)
    return next((each.stack for each in errors if each.time >= event.time - 1), [])


def ipv6_notes(history: History, job: str) -> list[Note]:
    """What the job's own code did in vain, and got by without."""
    if not _has_only_ipv6(history):
        return []
    notes: dict[str | None, Note] = {}
    deeds: list[tuple[Listened | Ipv4Sought, Stack, str]] = [
        (each, each.stack, f"listens on 0.0.0.0:{each.port}{{at}}, where no other node can reach it over IPv6")
        for each in history.of(Listened)
        if each.address == "0.0.0.0"
    ]
    deeds += [
        (
            each,
            _lookup_stack(history, each),
            f"asked in vain for the IPv4 address of {each.name}{{at}}, as gethostbyname does",
        )
        for each in history.of(Ipv4Sought)
    ]
    for event, stack, what in deeds:
        actor, source = history.actor(event), history.source(stack)
        # What a compiled module does as it is imported, as MPI's does, has no frame of its package.
        is_a_librarys = any("-packages/" in file for file, *_ in stack) or (stack and is_import_machinery(stack[-1][0]))
        if actor.job == job and history.user_frame(stack) and not is_a_librarys:
            message = f"{actor} {what.replace('{at}', at(source))}"
            notes.setdefault(source, Note(kind="ipv4-only", message=message, job=job, ranks=ranks_of([actor])))
    return list(notes.values())

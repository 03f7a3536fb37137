"""The write conflicts that only NFS has: lost appends, and a lock that two nodes both got."""

from __future__ import annotations

from collections.abc import Iterator

from distlab.base.words import counted, name_ranks
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.file_lives import FileLives
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import AppendsLost, FileLocked, LockGivenTwice, ProcessEvent

LOST_APPENDS = "lost-appends"
"""A finding's `what`."""


def nfs_conflicts(lives: FileLives) -> Iterator[Finding]:
    history = lives.history
    twice = history.of(LockGivenTwice)
    for path in dict.fromkeys(each.path for each in twice):
        yield _lock_held_twice(lives, next(each for each in twice if each.path == path))
    losses = history.of(AppendsLost)
    for path in dict.fromkeys(each.path for each in losses):
        if finding := _lost_appends(lives, [each for each in losses if each.path == path]):
            yield finding


def _finding(history: History, message: str, path: str, events: list[ProcessEvent], source: str | None) -> Finding:
    actors = list(map(history.actor, events))
    finding = Finding(kind="write-conflict", message=message, job=actors[0].job, path=history.shorten(path))
    finding.ranks, finding.nodes, finding.source, finding.time = (
        ranks_of(actors),
        nodes_of(actors),
        source,
        events[0].time,
    )
    return finding


def _lock_held_twice(lives: FileLives, second: LockGivenTwice) -> Finding:
    history, path = lives.history, second.path
    life = lives.at(second.node, path)
    # A lock on a part of a file leaves no event, so its holder is one who had the file open.
    signs: list[ProcessEvent] = [*life.looks, *life.changes]
    signs += [each for each in history.of(FileLocked) if each.path == path and each.time < second.time + 0.1]
    first = next((each for each in reversed(signs) if each.node != second.node), None)
    holder, source = history.actor(first) if first else "another node", history.source(second.stack)
    message = f"{history.actor(second)} got the lock on {history.shorten(path)}{at(source)} while {holder} held it"
    finding = _finding(history, message, path, [second, *filter(None, [first])], source)
    finding.evidence = ["on this NFS each node keeps its locks to itself, as with the mount option nolock"]
    finding.fix = "let one rank do the work and the others wait at a barrier, or use a lock file made with O_EXCL"
    return finding


def _lost_appends(lives: FileLives, losses: list[AppendsLost]) -> Finding | None:
    history, path = lives.history, losses[0].path
    changes = lives.at(losses[0].node, path).changes
    writes = list(
        {history.actor(each): each for each in reversed(changes) if each.how in ("append", "overwrite")}.values()
    )
    writes = sorted((each for each in writes if history.actor(each).role != "launcher"), key=lambda each: each.time)
    if len({each.node for each in writes}) < 2:
        return None
    source = next(filter(None, (history.source(each.stack) for each in reversed(writes))), None)
    who = name_ranks(ranks) if (ranks := ranks_of(map(history.actor, writes))) else "several nodes"
    size = counted(sum(each.size for each in losses), "byte")
    message = f"{who} each appended to {history.shorten(path)}{at(source)}, and at least {size} were written over"
    finding = _finding(history, message, path, [losses[0], *writes], source)
    finding.what = [LOST_APPENDS]
    finding.evidence = [
        f"NFS cannot append: {losses[0].node} wrote where it believed the file to end, as another node had"
    ]
    if any("/hydra/" in file and not history.is_user_code(file) for each in writes for file, *_ in each.stack[-4:]):
        finding.evidence.append("Hydra opens this log; its setting hydra.job_logging.handlers.file.filename names it")
    finding.fix = (
        "give each rank its own file, let rank 0 alone write, or hold a lock on the file from before each write"
    )
    return finding

"""Files that only some nodes' disks hold, and ranks that read an old copy of one."""

from __future__ import annotations

import posixpath
import shlex
from collections import defaultdict

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.files.outside import as_typed, folders_outside, with_tilde
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.file_lives import REMOVALS, FileLives
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import FileChanged, FileKept, FileRead
from distlab.scenario.model.declarations import FindingKind

MISSING_ON_NODE = FindingKind("missing-on-node", "a rank wanted a file that only another node's disk holds")
_WRITES = ("overwrite", "create", "rename", "update", "append")


def private_writes(history: History) -> dict[str, list[FileChanged]]:
    """Writes to private disks, of files that were still there at the end."""
    kept = {(event.disk, event.path) for event in history.of(FileKept) if event.disk != "shared"}
    writes: dict[str, list[FileChanged]] = defaultdict(list)
    for event in history.of(FileChanged):
        if event.how in _WRITES and (event.node, event.path) in kept:
            writes[event.path].append(event)
    return writes


def sharing_fix(history: History, path: str) -> str:
    short = history.shorten(path)
    if short.startswith("/"):
        holders = (as_typed(history, each) for each in folders_outside(history) if is_within(path, each))
        folder = next(holders, with_tilde(history, posixpath.dirname(path)))
    else:
        folder = short.partition("/")[0] if "/" in short else "."
    if folder in ("/tmp", "/dev/shm"):
        return f"each node has its own {folder}: use a shared folder, or pass --nodes 1 if the job is for one machine"
    return f"pass --shared {shlex.quote(folder)} if the real cluster shares it; else send the data in a collective"


def stale_reads(lives: FileLives) -> list[Finding]:
    """Ranks that read the caller's old copy of a file after another node had rewritten or removed it."""
    history = lives.history
    changed: dict[str, list[FileChanged]] = defaultdict(list)
    for change in lives.changes:
        if (
            change.how in (*_WRITES, *REMOVALS)
            and not change.failed
            and history.disk(change.node, change.path) != "shared"
        ):
            changed[change.path].append(change)
    stale: dict[tuple[str, str], list[tuple[FileRead, FileChanged]]] = defaultdict(list)
    for read in history.of(FileRead):
        changes = changed.get(read.path, [])
        if read.found and read.how != "list" and all(each.node != read.node for each in changes):
            earlier = [each for each in changes if each.time < read.time and _replaces_contents(each)]
            is_callers = any(each.existed or each.how == "rename" for each in earlier[:1])
            if is_callers and _is_meant_for(lives, earlier[0], read):
                write = next((each for each in earlier if each.how not in REMOVALS), earlier[0])
                stale[history.actor(read).job, read.path].append((read, write))
    return [_stale_finding(history, job, pairs) for (job, _), pairs in list(stale.items())[:20]]


def _replaces_contents(change: FileChanged) -> bool:
    return change.how != "append" and not (change.how == "update" and not change.existed)


def _is_meant_for(lives: FileLives, change: FileChanged, read: FileRead) -> bool:
    """A rank that is merely slower, as in loading a checkpoint that rank 0 soon replaces, wanted the old copy."""
    order, writer, reader = lives.order, lives.history.actor(change), lives.history.actor(read)
    if writer.cohort != reader.cohort or not order.is_unordered(order.moment(change), order.moment(read)):
        return True
    if change.how in (*REMOVALS, "update"):
        return False
    own_reads = lives.at(change.node, change.path).looks_between(0, change.time)
    return not any(each.found and each.how == "open" for each in own_reads)


def _stale_finding(history: History, job: str, pairs: list[tuple[FileRead, FileChanged]]) -> Finding:
    read, write = pairs[0]
    readers, source, short = (
        [history.actor(each) for each, _ in pairs],
        history.source(read.stack),
        history.shorten(read.path),
    )
    who = name_ranks(ranks_of(readers)) if len(ranks_of(readers)) > 1 else readers[0]
    is_removed = write.how in REMOVALS
    elsewhere = f"it was removed only on {write.node}" if is_removed else f"the new one is only on {write.node}"
    finding = Finding(kind="missing-on-node", message=f"{who} read an old copy of {short}{at(source)}; {elsewhere}")
    finding.job, finding.path, finding.source, finding.time = job, short, source, read.time
    finding.ranks, finding.nodes = ranks_of(readers), nodes_of(readers)
    finding.evidence = [
        f"{history.actor(write)} {'removed' if is_removed else 'rewrote'} it{at(history.source(write.stack))}"
    ]
    finding.fix = sharing_fix(history, read.path)
    return finding

"""Files that only some nodes' disks hold, and ranks that read an old copy of one."""

from __future__ import annotations

import posixpath
import shlex
from collections import defaultdict

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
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
        folder = posixpath.dirname(short)
        folder = "~" + folder[len(history.run.home) :] if is_within(folder, history.run.home) else folder
    else:
        folder = short.partition("/")[0] if "/" in short else "."
    return f"pass --shared {shlex.quote(folder)} if the real cluster shares it; else send the data in a collective"


def stale_reads(history: History) -> list[Finding]:
    """Ranks that read the caller's old copy of a file after another node had rewritten it."""
    writes = private_writes(history)
    stale: dict[tuple[str, str], list[FileRead]] = defaultdict(list)
    for read in history.of(FileRead):
        others = writes.get(read.path, [])
        is_rewritten = any(each.time < read.time and each.how != "append" for each in others)
        is_from_callers = any(each.existed for each in others[:1]) or any(each.how == "rename" for each in others)
        if read.found and is_rewritten and is_from_callers and all(each.node != read.node for each in others):
            stale[history.actor(read).job, read.path].append(read)
    findings = []
    for (job, path), reads in list(stale.items())[:20]:
        readers, write, source = (
            list(map(history.actor, reads)),
            writes[path][0],
            history.source(reads[0].stack),
        )
        who = name_ranks(ranks_of(readers)) if len(ranks_of(readers)) > 1 else readers[0]
        message = f"{who} read an old copy of {history.shorten(path)}{at(source)}; the new one is only on {write.node}"
        finding = Finding(kind="missing-on-node", message=message, job=job, path=history.shorten(path), source=source)
        finding.ranks, finding.nodes, finding.time = ranks_of(readers), nodes_of(readers), reads[0].time
        finding.evidence = [f"{history.actor(write)} rewrote it{at(history.source(write.stack))}"]
        finding.fix = sharing_fix(history, path)
        findings.append(finding)
    return findings

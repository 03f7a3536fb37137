"""`missing-on-node`: a rank wanted a file that only another node's disk holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from distlab.base.paths import is_within
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.files.private_disks import private_writes, sharing_fix
from distlab.checks.naming_ranks import at
from distlab.history.error_messages import ENOENT, NO_SUCH_FILE
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.history.roster import Actor
from distlab.protocol.events import FileChanged, FileRead

_JUST_BEFORE_S, _BEFORE_WAITING_S = 0.25, 5.0
_FROM_AN_EMPTY_LISTING = (
    "IndexError",
    "AssertionError",
    "ValueError",
    "StopIteration",
    "KeyError",
    "RuntimeError",
)


def missing_on_node(failed: FailedJob) -> Finding | None:
    history = failed.history
    writes = private_writes(history)
    wants = [want for failure in failed.suspects for want in _wanted_by(history, failure, writes)]
    wants = wants or list(_wanted_before_waiting(failed, writes))
    if not wants:
        return None
    reader, path, source = wants[0]
    others = [each for each in failed.failures if each.cause == "own" and any(_wanted_by(history, each, writes))]
    readers = [actor for actor, _, _ in wants] + [each.actor for each in others]
    write = writes[path][0]
    message = f"{reader} wanted {history.shorten(path)}{at(source)}, which is only on {write.node}'s disk"
    evidence = [f"{history.actor(write)} wrote it{at(history.source(write.stack))}"]
    details = {
        "path": history.shorten(path),
        "source": source,
        "evidence": evidence,
        "fix": sharing_fix(history, path),
    }
    return failed.finding("missing-on-node", message, readers, **details)


Want = tuple[Actor, str, "str | None"]


def _elsewhere(writes: dict[str, list[FileChanged]], node: str, wanted: str) -> str | None:
    """A file at or below a path that other nodes wrote and this one did not."""
    paths = [wanted] if wanted in writes else [path for path in writes if is_within(path, wanted)]
    return next((path for path in paths if all(each.node != node for each in writes[path])), None)


def _wanted_by(history: History, failure: FailedProcess, writes: dict[str, list[FileChanged]]) -> Iterator[Want]:
    actor, raised = failure.actor, failure.exception
    source = history.source(failure.stack)
    reads = [each for each in history.of(FileRead) if each.time <= failure.time and each.node == actor.node]
    reads = [each for each in reads if history.actor(each) == actor]
    is_lacking = failure.says_loosely(NO_SUCH_FILE, ENOENT)
    named = [history.absolute(raised.filename)] if raised and raised.filename and is_lacking else []
    if failure.lacks_a_file and not named:
        words = re.findall(r"""[^\s'"`:,;()\[\]]*[./][^\s'"`:,;()\[\]]+""", "\n".join(failure.errors[-6:]))
        missed = {each.path for each in reads if not each.found}
        # The job's own message may name a path for any reason, so it counts only if the rank did look for it.
        named = [each for word in words if (each := history.absolute(word.rstrip("."))) in missed or is_lacking]
    looked_at: dict[str, float] = {}
    may_follow = raised is None or raised.type in _FROM_AN_EMPTY_LISTING or (is_lacking and not raised.filename)
    # Python's shutdown lies between a `raise SystemExit` and the exit that is seen.
    window_s = _JUST_BEFORE_S if raised else _BEFORE_WAITING_S
    for read in reads if failure.cause == "own" else ():
        is_listing = read.found and read.path not in writes
        is_recent = failure.time - read.time < window_s and not (
            is_listing and raised and raised.type == "RuntimeError"
        )
        if (is_listing or not read.found) and ((may_follow and is_recent) or failure.was_decided_at(read.stack)):
            looked_at[read.path] = read.time
    # A file that it looked for says more than a folder that it listed.
    for wanted in [*named, *sorted(looked_at, key=lambda path: path not in writes)]:
        is_too_wide = is_within(history.run.project, wanted) or wanted in ("/tmp", history.run.home)
        # If the error does not name it, a look is to blame only for what a shared disk would have shown by then.
        until = math.inf if wanted in named else looked_at[wanted]
        written = {path: changes for path, changes in writes.items() if changes[0].time < until}
        if not is_too_wide and (path := _elsewhere(written, actor.node, wanted)):
            yield actor, path, source


def _wanted_before_waiting(failed: FailedJob, writes: dict[str, list[FileChanged]]) -> Iterator[Want]:
    """A rank that polls for the file until time is up, or takes another branch for lack of it and stalls."""
    history = failed.history
    if not failed.is_stuck or (failed.first and failed.first.cause in ("own", "fault")):
        return
    stuck_at = failed.ending.time - (failed.scenario.hang_after if failed.ending.how == "stalled" else 0)
    for read in history.of(FileRead):
        actor = history.actor(read)
        if not read.found and actor.job == failed.job and read.time > stuck_at - _BEFORE_WAITING_S:
            path = _elsewhere(writes, read.node, read.path)
            if path and writes[path][0].time < read.time and is_within(path, history.run.project):
                yield actor, path, history.source(read.stack)

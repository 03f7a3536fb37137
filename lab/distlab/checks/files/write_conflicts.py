"""`write-conflict`: two ranks changed one file."""

from __future__ import annotations

from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.base import Outcome
from distlab.checks.files.conflicts import Clash, Conflicts
from distlab.checks.files.habits import habit_note
from distlab.checks.files.locks import Locks
from distlab.checks.files.rank_zero import rank_zero_patterns
from distlab.checks.naming_ranks import VERBS, at, nodes_of, ranks_of
from distlab.history.file_lives import REMOVALS, FileLife, FileLives
from distlab.history.history import History
from distlab.history.result import Finding, Note, Reason
from distlab.history.roster import Cohort
from distlab.protocol.events import FileChanged, FileLocked
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.scenario import Scenario

WRITE_CONFLICT = FindingKind("write-conflict", "two ranks changed one file on one disk", repeats_per_file=True)


def judge_writes(scenario: Scenario, lives: FileLives, locks: Locks, outcome: Outcome) -> None:
    history = lives.history
    by_path: dict[tuple[Cohort, str], list[FileChanged]] = defaultdict(list)
    for change in lives.changes:
        if change.how in VERBS and change.how != "append" and (actor := history.actor(change)).rank is not None:
            by_path[actor.cohort, change.path].append(change)
    contested = [changes for changes in by_path.values() if len(ranks_of(map(history.actor, changes))) > 1]
    doubtful = [life for life in lives.by_place.values() if life.unattributed or _cut_short(life)]
    if not contested and not doubtful:
        return
    conflicts = Conflicts(lives, locks)
    for changes in contested:
        _judge_path(scenario, lives, conflicts, changes, outcome)
    for life in doubtful:
        _judge_unseen(history, conflicts, life, outcome)


def _judge_path(
    scenario: Scenario, lives: FileLives, conflicts: Conflicts, changes: list[FileChanged], outcome: Outcome
) -> None:
    history, path = lives.history, changes[0].path
    by_disk: dict[str, list[FileChanged]] = defaultdict(list)
    for change in changes:
        by_disk[history.disk(change.node, path)].append(change)
    copies = [lives.by_place[disk, path] for disk in by_disk]
    if not any(change.size or change.ranges for change in changes) and not any(life.final_size for life in copies):
        return
    clashes = [clash for life in copies for clash in conflicts.among(by_disk[life.disk], life)]
    if not history.is_in_jobs_folders(path):
        # Libraries keep caches and scratch files here. They are only in trouble if they read one that is not whole.
        is_read = any(look.found and look.how == "open" for life in copies for look in life.looks)
        clashes = [clash for clash in clashes if is_read and all(each.how == "overwrite" for each in clash)]
    elif not clashes and len(copies) > 1 and any(conflicts.among(changes, copies[0])):
        outcome.notes += _private_disks_note(scenario, history, changes)
    if clashes and (note := habit_note(history, [each for clash in clashes for each in clash])):
        outcome.notes.append(note)
    elif clashes:
        outcome.findings.append(_conflict(history, clashes))


def _cut_short(life: FileLife) -> list[FileChanged]:
    """Updates whose later bytes were neither seen nor found by comparing."""
    return [each for each in life.changes if each.is_partly_seen and each.ranges and type(each) is FileChanged]


def _judge_unseen(history: History, conflicts: Conflicts, life: FileLife, outcome: Outcome) -> None:
    unguarded = [each for each in (*life.unattributed, *_cut_short(life)) if not conflicts.is_guarded(each)]
    ranks, short = ranks_of(map(history.actor, unguarded)), history.shorten(life.path)
    if len(ranks) < 2:
        return
    writers = ranks_of(history.actor(each) for each in life.changes if each.ranges)
    if len(writers) > 1 and any(each.is_partly_seen for each in unguarded):
        text = (
            f"several ranks wrote into {short}, and the lab follows only a file's first changes; it saw no clash "
            "among those. Use a lock or a file for each rank, or --skip files"
        )
        outcome.unknown.append(Reason("evidence-lost", text))
    else:
        message = (
            f"{name_ranks(ranks)} had {short} open for update while it changed, and the lab could not see which "
            "rank wrote which bytes; make sure that their parts do not overlap"
        )
        job = history.actor(unguarded[0]).job
        outcome.notes.append(Note(kind="unseen-writes", message=message, job=job, ranks=ranks, path=short))


def _conflict(history: History, clashes: list[Clash]) -> Finding:
    involved = sorted((each for clash in clashes for each in clash), key=lambda each: (each.how in REMOVALS, each.time))
    firsts = {history.actor(change).rank or 0: change for change in reversed(involved)}
    changes = [firsts[rank] for rank in sorted(firsts)]
    actors, short = list(map(history.actor, changes)), history.shorten(changes[0].path)
    source = next(filter(None, (history.source(change.stack) for change in reversed(changes))), None)
    verbs = {VERBS[change.how] for change in changes}
    verb = verbs.pop() if len(verbs) == 1 else "changed"
    return Finding(
        kind="write-conflict",
        message=f"{name_ranks(ranks_of(actors))} each {verb} {short}{at(source)}",
        job=actors[0].job,
        ranks=ranks_of(actors),
        nodes=nodes_of(actors),
        path=short,
        source=source,
        time=max(change.time for change in changes),
        evidence=[
            f"{history.actor(each)} {VERBS[each.how]} it{at(history.source(each.stack))}" for each in changes[:6]
        ],
        fix=_fix(history, clashes),
    )


def _fix(history: History, clashes: list[Clash]) -> str:
    kinds = {(earlier.how, later.how) for earlier, later in clashes}
    path = clashes[0][0].path
    if kinds == {("update", "update")}:
        return "give each rank its own range of the file, or write under a lock"
    if kinds == {("overwrite", "update")} and not any(later.replaces_data for _, later in clashes):
        return "put a barrier between making the file and the other ranks' writing into it"
    if all(later in REMOVALS and earlier not in REMOVALS for earlier, later in kinds):
        return "put a barrier between the writing and the clean-up"
    if any(lock.path == path for lock in history.of(FileLocked)):
        return "opening with 'w' empties the file before it is locked; take a lock on another file first"
    if all(_is_under_rank_zero_only(history, each) for clash in clashes for each in clash):
        return (
            "until a Trainer exists, Lightning's `rank_zero_only` takes each node's first process for rank 0; "
            "do this after making the Trainer, or launch with torchrun or srun"
        )
    return "let global rank 0 alone do it, with a barrier after, or give each rank its own file"


def _is_under_rank_zero_only(history: History, change: FileChanged) -> bool:
    is_wrapped = any(file.endswith("/lightning_utilities/core/rank_zero.py") for file, *_ in change.stack)
    process = history.roster.processes.get(change.process)
    return is_wrapped and not (process and process.joining and process.joining.time < change.time)


def _private_disks_note(scenario: Scenario, history: History, changes: list[FileChanged]) -> list[Note]:
    path = changes[0].path
    is_guarded = any(history.matches(pattern, path) for pattern in rank_zero_patterns(scenario))
    if is_guarded or "/.cache/" in path or habit_note(history, changes):
        return []
    actors, short = list(map(history.actor, changes)), history.shorten(path)
    message = (
        f"{name_ranks(ranks_of(actors))} each wrote {short} on their own node's disk. On a shared disk they would "
        "collide; test that with --condition shared-disk"
    )
    return [Note(kind="private-disks", message=message, job=actors[0].job, ranks=ranks_of(actors), path=short)]

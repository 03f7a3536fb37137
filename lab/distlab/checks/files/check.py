"""The `files` check: no two ranks fight over a file, and none reads a stale copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from distlab.base.paths import is_within, shape_of
from distlab.base.words import name_ranks
from distlab.checks.base import Check, Outcome
from distlab.checks.files.locks import Locks
from distlab.checks.files.private_disks import MISSING_ON_NODE, stale_reads
from distlab.checks.files.rank_zero import rank_zero_patterns
from distlab.checks.naming_ranks import VERBS, at, nodes_of, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding, Note, Reason
from distlab.history.roster import Actor
from distlab.history.runs import Runs
from distlab.protocol.events import FileChanged, FileKept, FileLocked, FileRead
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import FindingKind, NoSettings
from distlab.scenario.model.scenario import Scenario

_REMOVALS = ("remove", "move")
_MAX_PER_KIND = 20
_CHANGES_COMPARED = 500
FileChange = tuple[Actor, FileChanged]


class FilesCheck(Check):
    name = "files"
    description = "No two ranks write one file, and none reads a stale copy."
    kinds = (
        FindingKind("write-conflict", "two ranks changed one file on one disk", repeats_per_file=True),
        MISSING_ON_NODE,
    )
    is_default = True
    findings_outlast_losses = True

    def needs(self, settings: NoSettings) -> list[type[Message]]:
        return [FileChanged, FileLocked, FileRead, FileKept]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        return _judge_files(runs.main.scenario, runs.main.history)


def _judge_files(scenario: Scenario, history: History) -> Outcome:
    outcome = Outcome(summary="no two ranks wrote one file, and none read a stale copy")
    areas = [history.run.project, *history.run.shared]
    changes: dict[tuple[str, int, int, str], list[FileChange]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for event in history.of(FileChanged):
        if event.how in VERBS and event.how != "append" and any(is_within(event.path, area) for area in areas):
            actor = history.actor(event)
            sizes[event.path] = max(sizes[event.path], event.size)
            if actor.rank is not None:
                changes[actor.job, actor.launch, actor.attempt, event.path].append((actor, event))
    for kept in history.of(FileKept):
        sizes[kept.path] = max(sizes[kept.path], kept.size)
    contested = {key: all_ for key, all_ in changes.items() if sizes[key[3]] and len({a.rank for a, _ in all_}) > 1}
    locks = Locks(history) if contested else None
    readers = {(history.actor(read), read.path) for read in history.of(FileRead) if read.found}
    for (job, _, _, path), all_ in contested.items():
        assert locks is not None
        by_disk: dict[str, list[FileChange]] = defaultdict(list)
        for change in all_:
            by_disk[history.disk(change[1].node, path)].append(change)
        clashes = [clash for on_disk in by_disk.values() for clash in _clashing(on_disk, locks, readers)]
        if not clashes and any(_is_undecided(on_disk, locks) for on_disk in by_disk.values()):
            text = (
                f"several ranks wrote into {history.shorten(path)}, and the lab follows only a file's first "
                "changes; it saw no clash among those. Use a lock or a file for each rank, or --skip files"
            )
            outcome.unknown.append(Reason("evidence-lost", text))
        if clashes:
            outcome.findings.append(_conflict(history, job, path, clashes))
        elif len(by_disk) > 1 and any(_clashing(all_, locks, readers, on_one_disk=False)):
            outcome.notes += _private_disks_note(scenario, history, job, path, all_)
    outcome.findings += stale_reads(history)
    outcome.notes = list({shape_of(note.path or ""): note for note in outcome.notes}.values())[:_MAX_PER_KIND]
    return outcome


def _distinct(changes: list[FileChange], locks: Locks) -> list[FileChange]:
    """Each rank's first change of each kind speaks for its others."""
    distinct = {
        (actor, event.how, event.failed, locks.held(event), str(event.ranges)): (actor, event)
        for actor, event in reversed(changes)
    }
    return sorted(distinct.values(), key=lambda change: change[1].time)


def _is_undecided(changes: list[FileChange], locks: Locks) -> bool:
    """Whether a clash could hide among the changes to a file that were not seen or not compared."""
    if len({actor.rank for actor, _ in changes}) < 2:
        return False
    distinct = _distinct(changes, locks)
    unseen = [change for change in changes if change[1].is_partly_seen and change[1].ranges]
    # Whether two changes share a lock depends only on who made them under which locks.
    updates = {(actor, locks.held(event)): event for actor, event in distinct if event.how == "update"}
    suspects = {(actor, locks.held(event)): event for actor, event in [*unseen, *distinct[_CHANGES_COMPARED:]]}
    return any(
        other.rank != actor.rank and not locks.guard(event, theirs, True)
        for (actor, _), event in suspects.items()
        for (other, _), theirs in updates.items()
    )


def _clashing(
    changes: list[FileChange], locks: Locks, readers: set[tuple[Actor, str]], on_one_disk: bool = True
) -> Iterator[FileChange]:
    """The changes that clash with another rank's."""
    ordered = _distinct(changes, locks)[:_CHANGES_COMPARED]
    made = {actor for actor, event in changes if event.how == "create"}
    for index, (actor, event) in enumerate(ordered):
        for other, earlier in ordered[:index]:
            is_guarded = locks.guard(earlier, event, on_one_disk)
            if other.rank != actor.rank and not is_guarded and _clash((other, earlier), (actor, event), made, readers):
                yield from ((other, earlier), (actor, event))


def _clash(first: FileChange, second: FileChange, made: set[Actor], readers: set[tuple[Actor, str]]) -> bool:
    (one, earlier), (other, later) = first, second
    if one in made and other in made:
        # Each made it exclusively, and so had it alone: that is how a lock file works.
        return False
    if earlier.how in _REMOVALS:
        return (
            later.how in _REMOVALS
            and not (earlier.failed and later.failed)
            and (later.failed or earlier.failed or later.how == earlier.how)
        )
    if later.how in _REMOVALS:
        # Rank 0 prunes everyone's shards, and a rank that has read a file may clear it away.
        return not later.failed and other.rank != 0 and (other, later.path) not in readers
    if "update" in (earlier.how, later.how):
        if later.how != "update":
            return bool(earlier.ranges) and later.how == "overwrite"
        return _overlap(earlier.ranges, later.ranges)
    return True


def _overlap(one: list[list[int]], other: list[list[int]]) -> bool:
    reached = [0, 0]
    for start, end, side in sorted((*each, side) for side, ranges in enumerate((one, other)) for each in ranges):
        if start < reached[1 - side]:
            return True
        reached[side] = max(reached[side], end)
    return False


def _conflict(history: History, job: str, path: str, clashes: list[FileChange]) -> Finding:
    firsts = {actor.rank: (actor, event) for actor, event in sorted(clashes, key=lambda c: -c[1].time)}
    changes = [firsts[rank] for rank in sorted(firsts, key=lambda rank: rank or 0)]
    actors, short = [actor for actor, _ in changes], history.shorten(path)
    source = next(filter(None, (history.source(event.stack) for _, event in reversed(changes))), None)
    verbs = {VERBS[event.how] for _, event in changes}
    verb = verbs.pop() if len(verbs) == 1 else "changed"
    return Finding(
        kind="write-conflict",
        message=f"{name_ranks(ranks_of(actors))} each {verb} {short}{at(source)}",
        job=job,
        ranks=ranks_of(actors),
        nodes=nodes_of(actors),
        path=short,
        source=source,
        time=max(event.time for _, event in changes),
        evidence=[f"{actor} {VERBS[event.how]} it{at(history.source(event.stack))}" for actor, event in changes[:6]],
        fix="let global rank 0 alone do it, with a barrier after, or give each rank its own file",
    )


def _private_disks_note(
    scenario: Scenario, history: History, job: str, path: str, changes: list[FileChange]
) -> list[Note]:
    is_guarded = any(history.matches(pattern, path) for pattern in rank_zero_patterns(scenario))
    if is_guarded or "/.cache/" in path:
        return []
    actors, short = [actor for actor, _ in changes], history.shorten(path)
    message = (
        f"{name_ranks(ranks_of(actors))} each wrote {short} on their own node's disk. On a shared disk they would "
        "collide; test that with --condition shared-disk"
    )
    return [Note(kind="private-disks", message=message, job=job, ranks=ranks_of(actors), path=short)]

"""`read-race`: a rank read or listed what another had not finished writing, with nothing to order the two."""

from __future__ import annotations

import math
import posixpath
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from distlab.base.paths import is_within, matches, shape_of
from distlab.checks.base import Outcome
from distlab.checks.files.locks import Locks
from distlab.checks.files.looks import Looks
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.history.batch_scripts import is_python
from distlab.history.file_lives import FOLDER_CHANGES, REMOVALS, FileLife, FileLives
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.history.roster import Actor
from distlab.protocol.events import FileAltered, FileChanged, FileRead
from distlab.scenario.model.declarations import FindingKind

READ_RACE = FindingKind("read-race", "a rank read what another had not finished writing", repeats_per_file=True)
_FAILS_WITHIN_S = 1.0
_CHANGES_AFTER_A_LISTING = 2000
_MOST_PER_LINE = 20
_LONGEST_DELAY_S = 20


@dataclass
class _Race:
    look: FileRead
    write: FileChanged
    what: str | None
    """What the reader got, with `{writer}` for the other rank. None if it happened to come late enough."""


def _delay(race: _Race) -> str:
    """The setting that makes the write later than the read was, if the default of 1 s would not."""
    seconds = min(math.ceil(race.look.time - race.write.time + 0.5), _LONGEST_DELAY_S)
    return f", seconds: {seconds}" if seconds > 1 else ""


def judge_races(lives: FileLives, locks: Locks, outcome: Outcome) -> None:
    history = lives.history
    by_cause: dict[tuple[object, ...], list[_Race]] = defaultdict(list)
    for race in _Races(lives, locks).all():
        by_cause[history.actor(race.look).job, history.source(race.look.stack) or race.look.path].append(race)
    for races in by_cause.values():
        lost = sorted((race for race in races if race.what), key=lambda race: race.look.time)
        race = (lost or races)[0]
        reader, writer, path = history.actor(race.look), history.actor(race.write), history.shorten(race.write.path)
        source, written = history.source(race.look.stack), history.source(race.write.stack)
        readers = {history.actor(each.look) for each in lost or races}
        ranks = ranks_of(readers)
        if not race.what:
            message = (
                f"{reader} read {path}{at(source)} after {writer} wrote it{at(written)}, but only by luck: nothing "
                f"orders the two. Test that with --condition 'slow-disk: {{rank: {writer.rank}{_delay(race)}}}'"
            )
            outcome.notes.append(Note(kind="unordered-read", message=message, job=reader.job, ranks=ranks, path=path))
            continue
        verb = {"list": "listed", "test": "looked for"}.get(race.look.how, "read")
        what = race.what.replace("{writer}", str(writer))
        finding = Finding(
            kind="read-race", message=f"{reader} {verb} {history.shorten(race.look.path)}{at(source)} {what}"
        )
        finding.job, finding.ranks, finding.path, finding.source = reader.job, ranks, path, source
        finding.nodes, finding.time = nodes_of(readers), race.look.time
        if race.write.how in REMOVALS:
            finding.evidence = [f"{writer} removed {path}{at(written)}"]
            finding.fix = f"put a barrier on every rank between the read{at(source)} and the removal{at(written)}"
        else:
            finding.evidence = [f"{writer} wrote {path}{at(written)}"]
            finding.fix = f"put a barrier on every rank after the file is written{at(written)} and closed"
            if _is_in_the_background(history, race.write):
                finding.fix += "; before the barrier, wait for the thread or child that writes it"
        outcome.findings.append(finding)


def _is_in_the_background(history: History, write: FileChanged) -> bool:
    process = history.roster.processes[write.process]
    is_a_helper = not (process.identity or process.joining) and process.parent and is_python(process.parent)
    return bool(write.thread or is_a_helper)


class _Races:
    def __init__(self, lives: FileLives, locks: Locks) -> None:
        self._lives = lives
        self._history = lives.history
        self._actor = lives.history.actor
        self._locks = locks

    def all(self) -> Iterator[_Race]:
        found: dict[tuple[object, ...], int] = defaultdict(int)
        for life in self._lives.by_place.values():
            if self._locks.is_only_a_lock(life.path) or self._locks.is_taken_in_turn(life.path):
                continue
            looks = Looks(self._lives, life)
            for look, has_waited in looks.acted_on():
                # One line's races have one cause, and each search may have to go through the rest of the run.
                line = (look.process, repr(look.stack))
                if found[line, True] >= _MOST_PER_LINE:
                    continue
                race = self._of_listing(look, looks) if look.how == "list" else self._of_read(look, looks, life)
                if race is None and look.how == "open" and not has_waited and found[line, False] < _MOST_PER_LINE:
                    race = self._by_luck(look, life)
                if race:
                    found[line, bool(race.what)] += 1
                    yield race

    def _is_a_peers(self, change: FileChanged, look: FileRead) -> bool:
        one, other = self._actor(change), self._actor(look)
        return one.cohort == other.cohort and one.rank not in (None, other.rank) and change.how not in FOLDER_CHANGES

    def _is_unordered(self, change: FileChanged, look: FileRead, *, from_that_instant: bool = False) -> bool:
        order = self._lives.order
        return order.is_unordered(order.moment(change), order.moment(look), from_that_instant=from_that_instant)

    def _of_read(self, look: FileRead, looks: Looks, life: FileLife) -> _Race | None:
        last, coming = life.changes_around(look.time)
        if last and self._is_a_peers(last, look) and not last.failed:
            if not look.found and last.how not in REMOVALS:
                # A change is dated from the start of its call, and the file appears a little later.
                if self._is_unordered(last, look) and looks.came_before(look, last):
                    return _Race(look, last, "before {writer} had written it")
            elif what := self._too_soon(look, last, coming, life):
                return _Race(look, last, what)
        if coming is None or not self._is_a_peers(coming, look) or coming.how in REMOVALS:
            return None
        if not isinstance(coming, FileAltered) and looks.came_before(look, coming):
            return _Race(look, coming, f"before {{writer}} had written {'its new contents' if look.found else 'it'}")
        return None

    def _too_soon(self, look: FileRead, last: FileChanged, coming: FileChanged | None, life: FileLife) -> str | None:
        """What is wrong with a look that came after another rank had begun a change."""
        if not look.found:
            is_race = self._has_failed(look) and self._is_unordered(last, look)
            return "after {writer} had removed it" if is_race else None
        whole = life.final_size if coming is None else None if coming.how in ("rename", "create") else coming.size
        if last.how not in ("overwrite", "create") or look.size is None or whole is None or look.size >= whole:
            return None
        # A file that is flushed before each barrier, and grows after it, is read in good order.
        if look.size == 0 or self._has_failed(look) or self._is_unordered(last, look):
            return f"while {{writer}} was still writing it, and got {look.size:,} of {whole:,} bytes"
        return None

    def _has_failed(self, look: FileRead) -> bool:
        raised = self._history.roster.processes[look.process].raised
        if raised is None or not 0 <= raised.time - look.time < _FAILS_WITHIN_S:
            return False
        own, at_fault = self._history.user_frame(look.stack), self._history.user_frame(raised.stack)
        return bool(own and at_fault and own[0] == at_fault[0] and 0 <= at_fault[1] - own[1] <= 2)

    def _by_luck(self, look: FileRead, life: FileLife) -> _Race | None:
        last, _ = life.changes_around(look.time)
        if last is None or not look.found or last.how in REMOVALS or not self._is_a_peers(last, look):
            return None
        # A file that is renamed into place is whole as soon as it can be seen.
        is_whole = last.how == "rename" or (last.how == "create" and last.origin is not None)
        is_unordered = self._is_unordered(last, look, from_that_instant=is_whole)
        return _Race(look, last, None) if is_unordered and self._history.is_in_jobs_folders(life.path) else None

    @cached_property
    def _creations(self) -> list[FileChanged]:
        changes = (each for each in self._lives.changes if each.how not in (*REMOVALS, *FOLDER_CHANGES))
        return [change for change in changes if not change.existed]

    @cached_property
    def _uses(self) -> dict[tuple[Actor, str, bool], float]:
        """When each rank last opened a file of a shape, or with True, removed one."""
        opened = {(self._actor(e), shape_of(e.path), False): e.time for e in self._history.of(FileRead) if e.found}
        return opened | {
            (self._actor(e), shape_of(e.path), True): e.time for e in self._lives.changes if e.how in REMOVALS
        }

    def _of_listing(self, look: FileRead, looks: Looks) -> _Race | None:
        disk, ordered = self._history.disk(look.node, look.path), set()
        first = bisect_right(self._creations, look.time, key=lambda change: change.time)
        for change in self._creations[first : first + _CHANGES_AFTER_A_LISTING]:
            if not is_within(change.path, look.path) or (writer := self._actor(change)) in ordered:
                continue
            is_there = self._history.disk(change.node, change.path) == disk and self._is_a_peers(change, look)
            if is_there and self._was_wanted(look, change.path):
                if looks.came_before(look, change):
                    return _Race(
                        look, change, f"before {{writer}} had written {posixpath.relpath(change.path, look.path)}"
                    )
                ordered.add(writer)
        return None

    def _was_wanted(self, look: FileRead, path: str) -> bool:
        """Whether a listing was for such files as this. A folder holds others too, such as logs."""
        reader, shape = self._actor(look), shape_of(path)
        if self._uses.get((reader, shape, False), 0) > look.time:
            return look.pattern is None or self._fits(look, path)
        is_pruning = self._uses.get((reader, shape, True), 0) > look.time
        is_specific = look.pattern is not None and posixpath.basename(look.pattern).strip("*") != ""
        return is_specific and not is_pruning and self._fits(look, path)

    def _fits(self, look: FileRead, path: str) -> bool:
        pattern, run = look.pattern or "", self._history.run
        names = (name for name in self._history.names(path) if "**" in pattern or name.count("/") == pattern.count("/"))
        return any(matches(pattern, name, run.project, run.home) for name in names)

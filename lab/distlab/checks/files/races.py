"""`read-race`: a rank read or listed what another had not finished writing, with nothing to order the two."""

from __future__ import annotations

import posixpath
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from distlab.base.paths import is_within, matches, shape_of
from distlab.checks.base import Outcome
from distlab.checks.files.locks import Locks
from distlab.checks.naming_ranks import at
from distlab.history.file_lives import FOLDER_CHANGES, REMOVALS, FileLife, FileLives
from distlab.history.order import Moment
from distlab.history.result import Finding, Note
from distlab.history.roster import Actor
from distlab.protocol.events import Collective, FileAltered, FileChanged, FileRead, FileSeen
from distlab.scenario.model.declarations import FindingKind

READ_RACE = FindingKind("read-race", "a rank read what another had not finished writing", repeats_per_file=True)
_FAILS_WITHIN_S = 1.0
_CHANGES_AFTER_A_LISTING = 2000
_MOST_PER_LINE = 20


@dataclass
class _Race:
    look: FileRead
    write: FileChanged
    what: str | None
    """What the reader got, with `{writer}` for the other rank. None if it happened to come late enough."""


def judge_races(lives: FileLives, outcome: Outcome) -> None:
    history = lives.history
    by_cause: dict[tuple[object, ...], list[_Race]] = defaultdict(list)
    for race in _Races(lives).all():
        by_cause[history.actor(race.look).job, history.source(race.look.stack) or race.look.path].append(race)
    for races in by_cause.values():
        lost = sorted((race for race in races if race.what), key=lambda race: race.look.time)
        race = (lost or races)[0]
        reader, writer, path = history.actor(race.look), history.actor(race.write), history.shorten(race.write.path)
        source, written = history.source(race.look.stack), history.source(race.write.stack)
        readers = {history.actor(each.look) for each in lost or races}
        ranks = sorted({actor.rank or 0 for actor in readers})
        if not race.what:
            message = (
                f"{reader} read {path}{at(source)} after {writer} wrote it{at(written)}, but only by luck: nothing "
                f"orders the two. Test that with --condition 'slow-disk: {{rank: {writer.rank}}}'"
            )
            outcome.notes.append(Note(kind="unordered-read", message=message, job=reader.job, ranks=ranks, path=path))
            continue
        verb = {"list": "listed", "test": "looked for"}.get(race.look.how, "read")
        what = race.what.replace("{writer}", str(writer))
        finding = Finding(
            kind="read-race", message=f"{reader} {verb} {history.shorten(race.look.path)}{at(source)} {what}"
        )
        finding.job, finding.ranks, finding.path, finding.source = reader.job, ranks, path, source
        finding.nodes, finding.time = sorted({actor.node for actor in readers}), race.look.time
        if race.write.how in REMOVALS:
            finding.evidence = [f"{writer} removed {path}{at(written)}"]
            finding.fix = f"put a barrier on every rank between the read{at(source)} and the removal{at(written)}"
        else:
            finding.evidence = [f"{writer} wrote {path}{at(written)}"]
            finding.fix = f"put a barrier on every rank after the file is written{at(written)} and closed"
        outcome.findings.append(finding)


class _Races:
    def __init__(self, lives: FileLives) -> None:
        self._lives = lives
        self._history = lives.history
        self._actor = lives.history.actor
        self._locks = Locks(lives)

    def all(self) -> Iterator[_Race]:
        found: dict[tuple[object, ...], int] = defaultdict(int)
        for life in self._lives.by_place.values():
            if self._locks.is_only_a_lock(life.path) or self._locks.is_taken_in_turn(life.path):
                continue
            for look, has_tried_before in self._last_tries(life):
                # One line's races have one cause, and each search may have to go through the rest of the run.
                line = (look.process, repr(look.stack))
                if found[line, True] >= _MOST_PER_LINE:
                    continue
                race = self._of_listing(look) if look.how == "list" else self._of_read(look, life)
                if race is None and look.how == "open" and not has_tried_before and found[line, False] < _MOST_PER_LINE:
                    race = self._by_luck(look, life)
                if race and not self._is_overruled(look):
                    found[line, bool(race.what)] += 1
                    yield race

    def _last_tries(self, life: FileLife) -> Iterator[tuple[FileRead, bool]]:
        """The looks that a rank acted on. One that it repeated before it talked to anyone was only a wait."""
        writers = {self._actor(change) for change in life.changes}
        by_actor: dict[Actor, list[FileRead]] = defaultdict(list)
        for look in life.looks:
            actor = self._actor(look)
            if actor.rank is not None and (look.how == "list" or writers - {actor}):
                by_actor[actor].append(look)
        for actor, looks in by_actor.items():
            retried: FileRead | None = None
            for look, following in zip(looks, [*looks[1:], None], strict=True):
                if following and not self._lives.order.has_exchanged(actor, look.time, following.time):
                    retried = look if following.stack == look.stack else None
                    continue
                is_polled = look.count > 1 or (look.how == "test" and following and following.stack == look.stack)
                # A rank that reads a file again and again follows it as it grows.
                is_followed = retried and retried.found and look.how == "open"
                if not (isinstance(look, FileSeen) or look.how == "hold" or is_polled or is_followed):
                    yield look, retried is not None
                retried = None

    @cached_property
    def _collectives(self) -> dict[str, list[Collective]]:
        by_process: dict[str, list[Collective]] = defaultdict(list)
        for call in self._history.of(Collective):
            by_process[call.process].append(call)
        return by_process

    def _is_overruled(self, look: FileRead) -> bool:
        """Ranks often all look, and then take one rank's answer from a broadcast."""
        calls = self._collectives.get(look.process, [])
        following = bisect_right(calls, look.time, key=lambda call: call.time)
        return look.how != "open" and following < len(calls) and calls[following].operation == "broadcast"

    def _is_a_peers(self, change: FileChanged, look: FileRead) -> bool:
        one, other = self._actor(change), self._actor(look)
        is_same_attempt = (one.job, one.launch, one.attempt) == (other.job, other.launch, other.attempt)
        return is_same_attempt and one.rank not in (None, other.rank) and change.how not in FOLDER_CHANGES

    def _moment(self, event: FileChanged | FileRead) -> Moment:
        return Moment(self._actor(event), event.time)

    def _of_read(self, look: FileRead, life: FileLife) -> _Race | None:
        order, index = self._lives.order, life.index_after(look.time)
        last = life.changes[index - 1] if index else None
        coming = life.changes[index] if index < len(life.changes) else None
        if any(self._actor(each) == self._actor(look) for each in life.changes[index : index + 3]) and not look.found:
            # It made the file itself for want of it. Whether that clashes is a question about writes.
            return None
        if look.how == "test" and any(self._actor(each) == self._actor(look) and each.found for each in life.looks):
            # As in `if not exists(path) and rank == 0: build()`, with a barrier and a read to follow.
            return None
        if last and self._is_a_peers(last, look) and not last.failed and (what := self._too_soon(look, last, life)):
            return _Race(look, last, what)
        if coming is None or not self._is_a_peers(coming, look) or coming.how in REMOVALS:
            return None
        if isinstance(coming, FileAltered) or self._rewrites_it(look, life, index) or self._looked_first(coming, look):
            return None
        if order.is_unordered(self._moment(look), self._moment(coming)):
            return _Race(look, coming, f"before {{writer}} had written {'its new contents' if look.found else 'it'}")
        return None

    def _rewrites_it(self, look: FileRead, life: FileLife, index: int) -> bool:
        own = next((each for each in life.changes[index:][:50] if self._actor(each) == self._actor(look)), None)
        return bool(
            own
            and own.how not in REMOVALS
            and not self._lives.order.has_exchanged(self._actor(look), look.time, own.time)
        )

    def _looked_first(self, write: FileChanged, look: FileRead) -> bool:
        """Whether the writer made the same look just before. Then all ranks were meant to see what was there."""
        writer, line = self._actor(write), self._history.source(look.stack)
        earlier = self._lives.at(write.node, look.path).looks_between(0, write.time)
        same = (each for each in reversed(earlier) if self._actor(each) == writer and each.how == look.how)
        own = next((each for each in same if self._history.source(each.stack) == line), None)
        return own is not None and not self._lives.order.has_exchanged(writer, own.time, write.time)

    def _too_soon(self, look: FileRead, last: FileChanged, life: FileLife) -> str | None:
        """What is wrong with a look that came after another rank had begun a change."""
        order, moments = self._lives.order, (self._moment(last), self._moment(look))
        if not look.found:
            if last.how not in REMOVALS:
                is_race = order.is_unordered(*moments) and not self._looked_first(last, look)
                return "before {writer} had written it" if is_race else None
            return "after {writer} had removed it" if self._has_failed(look) and order.is_unordered(*moments) else None
        index = life.index_after(look.time)
        coming = life.changes[index] if index < len(life.changes) else None
        whole = life.final_size if coming is None else None if coming.how in ("rename", "create") else coming.size
        if last.how not in ("overwrite", "create") or look.size is None or whole is None or look.size >= whole:
            return None
        # A file that is flushed before each barrier, and grows after it, is read in good order.
        if look.size == 0 or self._has_failed(look) or order.is_unordered(*moments):
            return f"while {{writer}} was still writing it, and got {look.size:,} of {whole:,} bytes"
        return None

    def _has_failed(self, look: FileRead) -> bool:
        raised = self._history.roster.processes[look.process].raised
        if raised is None or not 0 <= raised.time - look.time < _FAILS_WITHIN_S:
            return False
        own, at_fault = self._history.user_frame(look.stack), self._history.user_frame(raised.stack)
        return bool(own and at_fault and own[0] == at_fault[0] and 0 <= at_fault[1] - own[1] <= 2)

    def _by_luck(self, look: FileRead, life: FileLife) -> _Race | None:
        index = life.index_after(look.time)
        last = life.changes[index - 1] if index else None
        if last is None or not look.found or last.how in REMOVALS or not self._is_a_peers(last, look):
            return None
        # A file that is renamed into place is whole as soon as it can be seen.
        is_whole = last.how == "rename" or (last.how == "create" and last.origin is not None)
        is_unordered = self._lives.order.is_unordered(
            self._moment(last), self._moment(look), from_that_instant=is_whole
        )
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

    def _of_listing(self, look: FileRead) -> _Race | None:
        disk, ordered = self._history.disk(look.node, look.path), set()
        first = bisect_right(self._creations, look.time, key=lambda change: change.time)
        for change in self._creations[first : first + _CHANGES_AFTER_A_LISTING]:
            if not is_within(change.path, look.path) or (writer := self._actor(change)) in ordered:
                continue
            is_there = self._history.disk(change.node, change.path) == disk and self._is_a_peers(change, look)
            if is_there and self._was_wanted(look, change.path):
                is_unordered = self._lives.order.is_unordered(self._moment(look), self._moment(change))
                if is_unordered and not self._looked_first(change, look):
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

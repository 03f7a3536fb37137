"""The life of each file on each disk: who changed it and who looked at it, in order of time."""

from __future__ import annotations

import posixpath
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from distlab.history.history import History
from distlab.history.order import Moment, Order
from distlab.history.roster import Actor
from distlab.protocol.events import FileAltered, FileChanged, FileKept, FileRead, FileSeen

REMOVALS = ("remove", "move")
FOLDER_CHANGES = ("mkdir", "rmdir")
Place = tuple[str, str]
"""A disk, and a path on it."""


@dataclass
class FileLife:
    disk: str
    path: str
    changes: list[FileChanged] = field(default_factory=list)
    looks: list[FileRead] = field(default_factory=list)
    final_size: int | None = None
    unattributed: list[FileAltered] = field(default_factory=list)
    """Unseen writes that may have been any of several ranks'."""

    def index_after(self, time: float) -> int:
        return bisect_right(self.changes, time, key=lambda change: change.time)

    def changes_around(self, time: float) -> tuple[FileChanged | None, FileChanged | None]:
        """The last change up to a time, and the first after it."""
        index = self.index_after(time)
        return self.changes[index - 1] if index else None, self.changes[index] if index < len(self.changes) else None

    @cached_property
    def first_changes(self) -> dict[str, FileChanged]:
        """By process."""
        return {change.process: change for change in reversed(self.changes)}

    def looks_between(self, start: float, end: float) -> list[FileRead]:
        first, last = (bisect_left(self.looks, time, key=lambda look: look.time) for time in (start, end))
        return self.looks[first:last]


class FileLives:
    def __init__(self, history: History) -> None:
        self.history = history
        self.by_place: dict[Place, FileLife] = {}
        hard_links: dict[Place, str] = {}
        for change in history.of(FileChanged):
            life = self.at(change.node, change.path)
            life.changes.append(change)
            if change.how not in ("overwrite", "update", "append"):
                hard_links.pop((life.disk, life.path), None)
                hard_links |= (
                    {(life.disk, life.path): change.origin} if change.how == "create" and change.origin else {}
                )
            elif other_name := hard_links.get((life.disk, life.path)):
                self.at(change.node, other_name).changes.append(same := change.copy())
                same.path = other_name
        for look in sorted([*history.of(FileRead), *history.of(FileSeen)], key=lambda look: look.time):
            self.at(look.node, look.path).looks.append(look)
        for kept in history.of(FileKept):
            if (kept.disk, kept.path) in self.by_place:
                self.by_place[kept.disk, kept.path].final_size = kept.size
        self._attribute_unseen_writes()

    def at(self, node: str, path: str) -> FileLife:
        place = (self.history.disk(node, path), path)
        if place not in self.by_place:
            self.by_place[place] = FileLife(*place)
        return self.by_place[place]

    @cached_property
    def changes(self) -> list[FileChanged]:
        """Every change whose maker is known."""
        return sorted((each for life in self.by_place.values() for each in life.changes), key=lambda each: each.time)

    @cached_property
    def by_folder(self) -> dict[Place, list[FileChanged]]:
        folders: dict[Place, list[FileChanged]] = defaultdict(list)
        for change in self.changes:
            folders[self.history.disk(change.node, change.path), posixpath.dirname(change.path)].append(change)
        return folders

    def _attribute_unseen_writes(self) -> None:
        """What changed while a process had a file open is its own doing, unless another's write explains it."""
        suspects: dict[Place, list[FileAltered]] = defaultdict(list)
        for alteration in self.history.of(FileAltered):
            life, end = self.at(alteration.node, alteration.path), alteration.time + alteration.open_for
            # A write is dated from the start of its burst, and a file that is written whole from its opening.
            meanwhile = life.changes[max(0, life.index_after(alteration.time) - 1) : life.index_after(end)]
            others = [each for each in meanwhile if each.process != alteration.process]
            is_rewritten = any(each.how in ("overwrite", "append") and each.time > alteration.time for each in others)
            explained = [part for each in others if each.time > alteration.time - 0.1 for part in each.ranges]
            rest = alteration.copy()
            rest.ranges = _without(alteration.ranges, explained)
            if not is_rewritten and (rest.ranges or not (alteration.ranges or explained)):
                suspects[life.disk, life.path] += [rest, *self._as_by_its_maker(rest, life, others)]
        for place, alterations in suspects.items():
            life = self.by_place[place]
            for one in alterations:
                is_shared = any(self._may_be_one_write(one, other) for other in alterations)
                (life.unattributed if is_shared else life.changes).append(one)
            life.changes.sort(key=lambda change: change.time)

    def _as_by_its_maker(self, change: FileAltered, life: FileLife, others: list[FileChanged]) -> Iterator[FileAltered]:
        """A process that made the file and mapped it may have written too, though it never opened it for update."""
        mappers = {look.process for look in life.looks if look.how == "hold"}
        for making in (each for each in others if each.how in ("overwrite", "create") and each.process in mappers):
            same = change.copy()
            same.process, same.stack = making.process, making.stack
            yield same

    def _may_be_one_write(self, one: FileAltered, other: FileAltered) -> bool:
        is_at_once = one.time < other.time + other.open_for and other.time < one.time + one.open_for
        return is_at_once and self.history.actor(one) != self.history.actor(other)

    @cached_property
    def order(self) -> Order:
        return Order(self.history, [*self._sightings(), *self._turns_at_lock_files()])

    @property
    def has_unseen_order(self) -> bool:
        return "order" in vars(self) and self.order.was_in_doubt

    def _sightings(self) -> Iterator[tuple[Moment, Moment]]:
        """A rank that sees a file, or sees it gone, comes after the rank that did it. Ranks wait for markers so."""
        actor = self.history.actor
        for place, life in self.by_place.items():
            inside, passed = self.by_folder.get(place, []), 0
            latest: dict[Actor, FileChanged] = {}
            for look in life.looks:
                if look.how == "hold":
                    continue
                last, _ = life.changes_around(look.time)
                seen = [last] if last and look.found != _is_gone(last) else []
                while look.how == "list" and passed < len(inside) and inside[passed].time < look.time:
                    latest[actor(inside[passed])], passed = inside[passed], passed + 1
                for change in [*seen, *(latest.values() if look.how == "list" else ())]:
                    yield Moment(actor(change), change.time), Moment(actor(look), look.time)

    @cached_property
    def lock_file_turns(self) -> list[tuple[FileChanged, FileChanged]]:
        """Each exclusive creation that its maker undid, of a file or a folder that several processes make."""
        turns = []
        for life in self.by_place.values():
            made: dict[Actor, FileChanged] = {}
            pairs = []
            for change in life.changes if len(life.changes) > 2 else ():
                actor = self.history.actor(change)
                if change.how in ("create", "mkdir"):
                    made[actor] = change
                elif change.how in ("remove", "rmdir") and not change.failed and actor in made:
                    pairs.append((made.pop(actor), change))
            if len({creation.process for creation, _ in pairs} | {each.process for each in made.values()}) > 1:
                turns += sorted(pairs, key=lambda pair: pair[1].time)
        return turns

    def _turns_at_lock_files(self) -> Iterator[tuple[Moment, Moment]]:
        actor = self.history.actor
        for (_, release), (creation, _) in zip(self.lock_file_turns, self.lock_file_turns[1:], strict=False):
            if self.at(release.node, release.path) is self.at(creation.node, creation.path):
                yield Moment(actor(release), release.time), Moment(actor(creation), creation.time)


def _is_gone(change: FileChanged) -> bool:
    return change.how in (*REMOVALS, "rmdir")


def _without(ranges: list[list[int]], taken: list[list[int]]) -> list[list[int]]:
    rest: list[list[int]] = []
    taken, passed = sorted(taken), 0
    for start, end in sorted(ranges):
        while passed < len(taken) and taken[passed][0] < end and start < end:
            low, high = taken[passed]
            if low > start:
                rest.append([start, low])
            start = max(start, high)
            passed += high <= end
        if start < end:
            rest.append([start, end])
    return rest

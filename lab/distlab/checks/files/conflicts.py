"""Which changes to one file clash: one rank's change loses what another's made, or could have."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from distlab.checks.files.locks import Locks
from distlab.history.file_lives import REMOVALS, FileLife, FileLives
from distlab.history.order import Moment
from distlab.protocol.events import FileAltered, FileChanged

Clash = tuple[FileChanged, FileChanged]
_WHOLE_FILE = ("overwrite", "create", "rename")


class _LastWriters:
    """For each byte of a file, the change that wrote it last."""

    def __init__(self, first: FileChanged | None = None) -> None:
        self._starts = [0]
        self._writers = [first]

    def all(self) -> list[FileChanged]:
        return list({id(each): each for each in self._writers if each}.values())

    def write(self, change: FileChanged) -> list[FileChanged]:
        """Returns the changes whose bytes it replaces."""
        replaced: dict[int, FileChanged] = {}
        for start, end in change.ranges:
            first, after = bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)
            replaced |= {id(each): each for each in self._writers[first:after] if each}
            is_split = after == len(self._starts) or self._starts[after] > end
            tail = [(end, self._writers[after - 1])] if is_split else []
            first += self._starts[first] < start
            self._starts[first:after] = [start, *(at for at, _ in tail)]
            self._writers[first:after] = [change, *(writer for _, writer in tail)]
        return list(replaced.values())


class Conflicts:
    def __init__(self, lives: FileLives, locks: Locks) -> None:
        self._lives = lives
        self._actor = lives.history.actor
        self._locks = locks
        self._turns = {id(each): turn for turn in lives.lock_file_turns for each in turn}

    def among(self, changes: list[FileChanged], life: FileLife) -> Iterator[Clash]:
        """The clashes among changes to one path, which come in order of time."""
        if self._locks.is_only_a_lock(life.path):
            return
        for earlier, later, is_clash in self._pairs(self._without_turns(changes), life):
            if is_clash and not self._locks.guard(earlier, later):
                yield earlier, later

    def is_guarded(self, change: FileChanged) -> bool:
        return bool(self._locks.held(change))

    def _without_turns(self, changes: list[FileChanged]) -> list[FileChanged]:
        """Whoever makes a file exclusively has it alone until removing it, unless another rank interferes."""
        holders: set[object] = set()
        for change in changes:
            if change.how == "create":
                holders.add(self._actor(change))
            elif self._actor(change) not in holders and holders and not change.failed:
                return changes
            elif id(change) in self._turns:
                holders.discard(self._actor(change))
        return [] if any(id(change) in self._turns for change in changes) else changes

    def _pairs(self, changes: list[FileChanged], life: FileLife) -> Iterator[tuple[FileChanged, FileChanged, bool]]:
        writers, removal = _LastWriters(), None
        for change in changes:
            if change.how in REMOVALS:
                if removal and self._are_rivals(removal, change) and removal.failed != change.failed:
                    yield removal, change, not self._is_before(removal, change)
                for earlier in [] if change.failed else writers.all():
                    if self._are_rivals(earlier, change):
                        yield earlier, change, self._removes_too_soon(earlier, change, life)
                removal = change if not change.failed or removal is None or removal.failed else removal
            elif change.how in _WHOLE_FILE:
                for earlier in writers.all():
                    if self._are_rivals(earlier, change):
                        yield earlier, change, self._replaces(earlier, change, removal, life)
                writers = _LastWriters(change)
            elif change.how == "update":
                for earlier in writers.write(change):
                    if self._are_rivals(earlier, change):
                        yield earlier, change, self._writes_over(earlier, change)

    def _are_rivals(self, one: FileChanged, other: FileChanged) -> bool:
        return self._actor(one).rank != self._actor(other).rank

    def _moments(self, earlier: FileChanged, later: FileChanged) -> tuple[Moment, Moment]:
        # An unseen write came at some time while the file was open, so this is the most that can lie between them.
        open_for = later.open_for if isinstance(later, FileAltered) else 0
        return Moment(self._actor(earlier), earlier.time), Moment(self._actor(later), later.time + open_for)

    def _is_before(self, earlier: FileChanged, later: FileChanged) -> bool:
        return self._lives.order.is_before(*self._moments(earlier, later))

    def _was_read(self, earlier: FileChanged, later: FileChanged, life: FileLife) -> bool:
        looks = life.looks_between(earlier.time, later.time)
        return any(look.found and look.how in ("open", "hold") for look in looks)

    def _replaces(self, earlier: FileChanged, later: FileChanged, removal: FileChanged | None, life: FileLife) -> bool:
        """Taking turns is fine if each version was read, or cleared away by its maker, before the next."""
        is_cleared = removal and removal.time > earlier.time and self._actor(removal) != self._actor(later)
        return not ((is_cleared or self._was_read(earlier, later, life)) and self._is_before(earlier, later))

    def _writes_over(self, earlier: FileChanged, later: FileChanged) -> bool:
        """One rank may lay a file out for the others to fill in, and ranks may update it in turn."""
        order, moments = self._lives.order, self._moments(earlier, later)
        if earlier.how in _WHOLE_FILE:
            is_too_soon = earlier.how == "overwrite" and order.is_unordered(*moments, from_that_instant=True)
            return is_too_soon or (later.replaces_data and not later.has_read)
        is_laid_out = _extent(earlier) > _extent(later) and not later.replaces_data
        return not ((is_laid_out or later.has_read) and order.is_before(*moments))

    def _removes_too_soon(self, earlier: FileChanged, removal: FileChanged, life: FileLife) -> bool:
        order, moments = self._lives.order, self._moments(earlier, removal)
        if any(
            self._actor(look) == moments[1].actor and look.found
            for look in life.looks_between(earlier.time, removal.time)
        ):
            return False
        if not order.is_seen(*moments):
            # It is usual for rank 0 to prune everyone's files.
            return moments[1].actor.rank != 0 and not order.is_before(*moments)
        return order.is_unordered(*moments, from_that_instant=True)


def _extent(change: FileChanged) -> int:
    """numpy lays a file out by writing its last byte."""
    if len(change.ranges) == 1 and change.size < change.ranges[0][0] == change.ranges[0][1] - 1:
        return change.ranges[0][1]
    return sum(end - start for start, end in change.ranges)

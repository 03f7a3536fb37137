"""Did a rank act on what it saw of a file, and which version was it meant to see?"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from distlab.history.file_lives import REMOVALS, FileLife, FileLives
from distlab.history.roster import Actor
from distlab.protocol.events import FileChanged, FileRead, FileSeen

_RIVAL_MAKERS = 3


class Looks:
    """The looks at one path on one disk."""

    def __init__(self, lives: FileLives, life: FileLife) -> None:
        self._life = life
        self._lives = lives
        self._history = lives.history
        self._actor = lives.history.actor

    def acted_on(self) -> Iterator[tuple[FileRead, bool]]:
        """The looks whose answer a rank went on with, and for each whether the rank had waited for that answer."""
        by_actor: dict[Actor, list[FileRead]] = defaultdict(list)
        for look in self._life.looks:
            actor = self._actor(look)
            if actor.rank is not None and (look.how == "list" or self._changes.keys() - {actor}):
                by_actor[actor].append(look)
        for actor, looks in by_actor.items():
            last_found = max((look.time for look in looks if look.found), default=0.0)
            for look, has_waited in self._last_tries(actor, looks):
                if not self._got_another_answer(look, last_found):
                    yield look, has_waited

    def came_before(self, look: FileRead, write: FileChanged) -> bool:
        """Whether a look missed another rank's write that it was meant to see, and might as well have come after it.

        A rank that looks and then writes wants what was there before, and so do all that look from the same line.
        That is not so if it had set the write going before it looked.
        """
        own_write, writers_look = self._next_own_change(look), self._same_look(look, write)
        if own_write and own_write.how not in REMOVALS and self._leads_to(look, own_write):
            return False
        if writers_look and self._leads_to(writers_look, write):
            return False
        order = self._lives.order
        return order.is_unordered(order.moment(look), order.moment(write))

    def _last_tries(self, actor: Actor, looks: list[FileRead]) -> Iterator[tuple[FileRead, bool]]:
        """A look that a rank repeated before it talked to anyone was only a wait."""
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

    def _got_another_answer(self, look: FileRead, last_found: float) -> bool:
        """From a later look, from making the file itself, or from one rank's broadcast."""
        if look.how == "test" and last_found > look.time:
            return True
        if look.how != "list" and not look.found:
            first = self._life.index_after(look.time)
            if self._actor(look) in map(self._actor, self._life.changes[first : first + _RIVAL_MAKERS]):
                return True
        call = self._lives.order.next_collective(look) if look.how != "open" else None
        return call is not None and call.operation == "broadcast"

    def _leads_to(self, look: FileRead, write: FileChanged) -> bool:
        """Whether a rank went straight from its look to its write."""
        has_talked = self._lives.order.has_exchanged(self._actor(look), look.time, write.time)
        return not (has_talked or self._was_under_way(write, look))

    def _was_under_way(self, write: FileChanged, look: FileRead) -> bool:
        """Whether a rank had left a write to a thread or a child, and looked without waiting for it."""
        if write.process == look.process:
            return write.thread in look.busy_threads
        processes = self._history.roster.processes
        lookers = processes[look.process].lineage()
        started = min((p.started for p in processes[write.process].lineage() if p not in lookers), default=look.time)
        # Whether a child was idle cannot be seen, so one that has written the file before is taken for a pool's.
        if not self._lives.order.has_exchanged(self._actor(look), started, look.time):
            return False
        return self._lives.at(write.node, write.path).first_changes[write.process] is write

    def _next_own_change(self, look: FileRead) -> FileChanged | None:
        changes = self._changes.get(self._actor(look), []) if look.how != "list" else []
        index = bisect_right(changes, look.time, key=lambda change: change.time)
        return changes[index] if index < len(changes) else None

    def _same_look(self, look: FileRead, write: FileChanged) -> FileRead | None:
        """The writer's last look from the same line before it wrote."""
        looks = self._by_line.get((self._actor(write), look.how, self._history.source(look.stack)), [])
        index = bisect_left(looks, write.time, key=lambda each: each.time)
        return looks[index - 1] if index else None

    @cached_property
    def _changes(self) -> dict[Actor, list[FileChanged]]:
        by_actor: dict[Actor, list[FileChanged]] = defaultdict(list)
        for change in self._life.changes:
            by_actor[self._actor(change)].append(change)
        return by_actor

    @cached_property
    def _by_line(self) -> dict[tuple[Actor, str, str | None], list[FileRead]]:
        by_line: dict[tuple[Actor, str, str | None], list[FileRead]] = defaultdict(list)
        for look in self._life.looks:
            by_line[self._actor(look), look.how, self._history.source(look.stack)].append(look)
        return by_line

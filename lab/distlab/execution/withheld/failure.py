"""A failed process, as far as it tells what it lacked."""

from __future__ import annotations

import re
import signal
from functools import cached_property
from typing import NamedTuple

from distlab.base.paths import absolute
from distlab.history.error_messages import chain_of
from distlab.history.failed_processes import FailedProcess
from distlab.history.history import History
from distlab.history.roster import Process
from distlab.protocol.events import Executed, LookedIn, Missed, Spawned

_PRINTED_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")
_WORD = re.compile(r"""[^\s'"`:,;=()\[\]]+""")


class Lack(NamedTuple):
    thing: str
    cure: str


class Failure:
    def __init__(self, history: History, failed: FailedProcess) -> None:
        self.history = history
        self.process = failed.process
        self.actor = failed.actor
        self.time = failed.time
        self.raised = failed.exception
        """What ended it, or what it had caught just before it exited, as under Hydra."""
        self.has_exited = failed.raised is None
        self.status = failed.process.exit.status if failed.process.exit else None
        output = failed.process.exit.last_output if failed.process.exit else []
        caught = chain_of(failed.caught) if failed.caught else []
        self.lines = [*caught, *_last_words(output, self.status)] if self.has_exited else failed.errors
        self.text = "\n".join(self.lines)
        self.lacks_a_file = failed.lacks_a_file

    @cached_property
    def _looked_in(self) -> LookedIn | None:
        sender = self.raised.process if self.raised else self.process.id
        events = [each for each in self.history.of(LookedIn) if each.process == sender]
        return events[-1] if events else None

    @property
    def import_path(self) -> list[str]:
        return self._looked_in.import_path if self._looked_in else [self.history.run.project]

    def absolute(self, path: str) -> str:
        run = self.history.run
        return absolute(path, self._looked_in.cwd if self._looked_in else run.project, run.home)

    @cached_property
    def named_paths(self) -> list[str]:
        """The paths that its error is about."""
        if self.raised and self.raised.filename:
            return [self.absolute(self.raised.filename)]
        words = _WORD.findall(self.text) if self.lacks_a_file else []
        paths = [word.rstrip(".") for word in words if re.search(r"[./]\w", word)]
        return list(dict.fromkeys(map(self.absolute, paths)))

    @cached_property
    def family(self) -> list[Process]:
        """It, and the other processes that its rank answers for."""
        roster = self.history.roster
        return [each for each in roster.processes.values() if roster.actor(each.id) == self.actor]

    @cached_property
    def commands(self) -> list[list[str]]:
        """All that it and its ancestors have run. A script's last command may have taken its place."""
        own = {each.id for each in self.process.lineage()}
        events: list[Spawned | Executed] = [*self.history.of(Spawned), *self.history.of(Executed)]
        return [each.argv for each in events if each.process in own and each.argv]

    def misses(self, what: str) -> list[Missed]:
        """Those of its whole job, since a parent or a driver may have looked on its behalf."""
        distinct = {
            (each.name, repr(each.stack)): each
            for each in self.history.of(Missed)
            if each.what == what and each.time <= self.time and self.history.actor(each).job == self.actor.job
        }
        return list(distinct.values())


def _last_words(output: list[str], status: int | None) -> list[str]:
    """Earlier lines are complaints that the process got over. So is the last, if a signal ended it."""
    if status is not None and status < 0 and status != -signal.SIGABRT:
        return []
    return [line for line in output[-4:-1] if _PRINTED_EXCEPTION.match(line)] + output[-1:]

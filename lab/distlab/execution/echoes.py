"""Tells which of a launcher's lines only repeat a rank's, as all that `mpirun` and `pdsh` pass on does."""

from __future__ import annotations

from distlab.history.roster import Process
from distlab.protocol import ssh
from distlab.protocol.launched_ranks import starts_ranks

_MOST_KEPT = 20_000


class Echoes:
    def __init__(self) -> None:
        self._is_relayed: dict[Process, bool] = {}
        self._due: dict[tuple[str, str], int] = {}
        """By job and line: how many copies are still to come. They never do if a script captures them."""

    def are_new(self, process: Process, lines: list[str]) -> list[bool]:
        if process not in self._is_relayed:
            ancestors = process.lineage()[1:]
            self._is_relayed[process] = any(_relays(x) for x in ancestors)
        if not self._is_relayed[process]:
            return [not (self._due and self._take(process.job, line)) for line in lines]
        for line in lines:
            self._due[process.job, line] = self._due.get((process.job, line), 0) + 1
        if len(self._due) > _MOST_KEPT:
            self._due = dict(list(self._due.items())[-_MOST_KEPT // 2 :])
        return [True] * len(lines)

    def _take(self, job: str, line: str) -> bool:
        # pdsh puts the host's name first.
        for key in ((job, line), (job, line.partition(": ")[2])):
            if count := self._due.pop(key, 0):
                self._due |= {key: count - 1} if count > 1 else {}
                return True
        return False


def _relays(process: Process) -> bool:
    return starts_ranks(process.argv) or any(ssh.SESSION in word for word in process.argv[:4])

"""What a check is given to judge: a run, and the variants of it that checks asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from distlab.history.coverage import losses
from distlab.history.file_lives import FileLives
from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.history.roster import Actor
from distlab.protocol.events import DataStored
from distlab.protocol.reports import BulkData
from distlab.scenario.model.scenario import Scenario


class MissingEvidence(LookupError):
    """A check wanted something that is not there. It is unknown, for this reason."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    history: History
    folder: Path | None = None

    @property
    def has_succeeded(self) -> bool:
        """Whether every job finished, or was stopped as planned."""
        endings = [self.history.ending(job) for job in self.scenario.jobs]
        has_kept_its_ranks = any(map(self._has_kept_its_ranks, self.scenario.jobs))
        return all(ending and ending.has_succeeded for ending in endings) and not has_kept_its_ranks

    def _has_kept_its_ranks(self, job: str) -> bool:
        """A script with `mpirun -np 4` ignores a variant's one rank, and would be compared with itself."""
        planned = sum(map(len, self.history.planned_ranks(job).values()))
        if not (self.history.run.variant and self.scenario.jobs[job].independent and planned == 1):
            return False
        return any(each.identity and (each.identity.world or 1) > 1 for each in self.history.ranks_of(job))

    @cached_property
    def file_lives(self) -> FileLives:
        return FileLives(self.history)

    def data(self, name: str) -> Iterator[tuple[Actor, bytes]]:
        """The bulk data of a name, one process's at a time."""
        for event, file in self.data_files(name):
            with _reading(event):
                data = file.read()
            yield self.history.actor(event), data

    def data_files(self, name: str) -> Iterator[tuple[DataStored, BinaryIO]]:
        """The same for data that is too large to hold. Each file is open until the next is asked for."""
        if lost := losses(self.history, [BulkData]):
            raise MissingEvidence(Reason("evidence-lost", lost[0].detail))
        for event in (each for each in self.history.of(DataStored) if each.name == name):
            with _reading(event), (RunFolder(self.folder or Path()).data / Path(event.file).name).open("rb") as file:
                yield event, file


@contextmanager
def _reading(event: DataStored) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MissingEvidence(Reason("evidence-lost", f"cannot read {event.file}: {error.strerror}")) from None


class Runs:
    """`runs.main` is the run that the user asked for, and `runs[name]` a variant of it."""

    def __init__(self, main: Run, variants: Mapping[str, Run] | None = None) -> None:
        self.main = main
        self.variants = dict(variants or {})

    def __contains__(self, name: str) -> bool:
        return name in self.variants

    def __getitem__(self, name: str) -> Run:
        if name not in self.variants:
            raise MissingEvidence(Reason("variant-missing", f"the run {name}, which it compares with, is not there"))
        return self.variants[name]

"""What a run's history says about which conditions could matter."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from distlab.base.errors import ScenarioError
from distlab.base.paths import is_within
from distlab.history.file_lives import FOLDER_CHANGES
from distlab.history.history import History
from distlab.history.result import Note
from distlab.history.roster import Actor
from distlab.protocol.events import Bound, FileChanged, FileRead, FileSeen, Listened
from distlab.scenario.loading.overrides import read_condition
from distlab.scenario.model.conditions import Condition, SharedDisk, parse_condition
from distlab.trials.trial import Trial

_FLAG = re.compile(r"""--(condition|shared) (?:'([^']+)'|"([^"]+)"|([^\s`;]+))""")


@dataclass(frozen=True)
class Leads:
    """What the job was seen to do, which says which conditions could matter to it."""

    probes_ports: bool = False
    fixed_ports: frozenset[int] = frozenset()
    writes: int = 0
    """The most changes that one rank made to files in the project or a shared folder."""
    has_other_writers: bool = False
    """A rank other than 0 made some."""
    suggested: tuple[Trial, ...] = ()
    """The trials that its notes ask for."""
    shares_files: bool = False
    """One rank changed a file there that another changed or looked at."""

    def __or__(self, other: Leads) -> Leads:
        return Leads(
            self.probes_ports or other.probes_ports,
            self.fixed_ports | other.fixed_ports,
            max(self.writes, other.writes),
            self.has_other_writers or other.has_other_writers,
            tuple(dict.fromkeys(self.suggested + other.suggested)),
            self.shares_files or other.shares_files,
        )


def leads_of(history: History, trial: Trial, notes: list[Note]) -> Leads:
    binds = [each for each in history.of(Bound) if not each.error and history.actor(each).role != "launcher"]
    # A port that is bound twice was let go in between.
    times_bound = Counter((each.node, each.port, each.protocol) for each in binds)
    handed_out = {each.port for each in history.of(Bound) if not each.requested}
    listeners = [each for each in history.of(Listened) if each.requested and each.port not in handed_out]
    areas = [history.run.project, *history.run.shared]
    changes = [
        each
        for each in history.of(FileChanged)
        if "/__pycache__" not in each.path and any(is_within(each.path, area) for area in areas)
        if history.actor(each).rank is not None or history.actor(each).role == "worker"
    ]
    # Which rank gets to make a folder is a matter of luck.
    writers = Counter(history.actor(each).rank for each in changes if each.how not in FOLDER_CHANGES)
    return Leads(
        probes_ports=any(count > 1 for count in times_bound.values()),
        fixed_ports=frozenset(each.port for each in listeners if history.actor(each).role != "launcher"),
        writes=max(writers.values(), default=len(changes)),
        has_other_writers=any(writers),
        suggested=tuple(trial.plus(conditions) for note in notes if (conditions := suggested_by(note))),
        shares_files=_shares_files(history, changes),
    )


def _shares_files(history: History, changes: list[FileChanged]) -> bool:
    writers: dict[str, set[Actor]] = defaultdict(set)
    for change in changes:
        writers[change.path].add(history.actor(change))
    of_files = (each for each in changes if each.how not in FOLDER_CHANGES)
    # A listing is always fresh. Who makes a folder too is told that it is there.
    looks = (each for each in (*history.of(FileRead), *history.of(FileSeen)) if each.how != "list")
    uses: list[FileChanged | FileRead] = [*of_files, *looks]
    return any(
        writers.get(each.path, set()) - {history.actor(each)}
        for each in uses
        if not any(name in ("makedirs", "mkdir") for *_, name in each.stack)
    )


def suggested_by(note: Note) -> list[Condition]:
    """A note gives the flags that would test it, whichever package's check wrote it."""
    conditions: list[Condition] = []
    for flag, *spellings in _FLAG.findall(note.message):
        with contextlib.suppress(ScenarioError, ValueError):
            given = SharedDisk.name if flag == "shared" else read_condition("".join(spellings).rstrip(".,)"))
            conditions.append(parse_condition(given))
    return conditions

"""What a run's history tells the search."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict

from distlab.base.errors import ScenarioError
from distlab.base.paths import is_within
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.hunt.trial import Leads, Trial
from distlab.protocol.events import Bound, Collective, FileChanged, FileRead, JobEnded, Listened, Raised, Spawned
from distlab.scenario.loading.overrides import read_condition
from distlab.scenario.model.conditions import Condition, SharedDisk, parse_condition

_ABOUT_DIVIDING = re.compile(r"divisible|multiple of|divide .*evenly|evenly divide", re.IGNORECASE)
_WRITING_S = 0.25
_FLAG = re.compile(r"""--(condition|shared) (?:'([^']+)'|"([^"]+)"|([^\s`;]+))""")


def leads_of(history: History, trial: Trial, notes: list[Note]) -> Leads:
    binds = [each for each in history.of(Bound) if not each.error and history.actor(each).role != "launcher"]
    # A port that is bound twice was let go in between.
    times_bound = Counter((each.node, each.port, each.protocol) for each in binds)
    handed_out = {each.port for each in history.of(Bound) if not each.requested}
    listeners = [each for each in history.of(Listened) if each.requested and each.port not in handed_out]
    areas = [history.run.project, *history.run.shared]
    writers = Counter(
        rank
        for each in history.of(FileChanged)
        if "/__pycache__" not in each.path and any(is_within(each.path, area) for area in areas)
        if (rank := history.actor(each).rank) is not None or history.actor(each).role == "worker"
    )
    return Leads(
        probes_ports=any(count > 1 for count in times_bound.values()),
        fixed_ports=frozenset(each.port for each in listeners if history.actor(each).role != "launcher"),
        writes=max(writers.values(), default=0),
        has_other_writers=any(writers),
        suggested=tuple(trial.plus(conditions) for note in notes if (conditions := _suggested_by(note))),
    )


def _suggested_by(note: Note) -> list[Condition]:
    """A note gives the flags that would test it, whichever package's check wrote it."""
    conditions: list[Condition] = []
    for flag, *spellings in _FLAG.findall(note.message):
        with contextlib.suppress(ScenarioError, ValueError):
            given = SharedDisk.name if flag == "shared" else read_condition("".join(spellings).rstrip(".,)"))
            conditions.append(parse_condition(given))
    return conditions


def racing_writer(history: History) -> tuple[str, int] | None:
    """Who began to write a file after another rank's last look at it, or too shortly before to have finished."""
    writes: dict[tuple[str, str], list[FileChanged]] = defaultdict(list)
    for write in history.of(FileChanged):
        if write.how in ("overwrite", "create", "rename", "append"):
            writes[history.disk(write.node, write.path), write.path].append(write)
    for read in history.of(FileRead):
        process = history.roster.processes[read.process]
        has_choked = process.raised is not None and process.raised.time - read.time < _WRITING_S
        for write in writes.get((history.disk(read.node, read.path), read.path), [])[-3:]:
            writer = history.actor(write)
            is_racing = read.time - write.time < _WRITING_S and (has_choked or not read.found)
            if is_racing and writer.rank is not None and writer != history.actor(read):
                return writer.job, writer.rank
    return None


def working_seconds(history: History) -> float:
    """How long the jobs ran, without the wait for the cluster and for a warm interpreter."""
    starts, ends = history.of(Spawned), history.of(JobEnded)
    return ends[-1].time - starts[0].time if starts and ends else 0


def refuses_its_size(history: History, finding: Finding) -> bool:
    """Whether a rank failed a test of its settings, as for a batch that must divide among the ranks."""
    if finding.kind != "rank-failed":
        return False
    if _ABOUT_DIVIDING.search("\n".join([finding.message, *finding.evidence])):
        return True
    has_worked = {each.process for each in history.of(Collective)}
    refusers = {
        history.actor(each).rank
        for each in history.of(Raised)
        if each.type in ("AssertionError", "ValueError") and each.process not in has_worked
        if history.source(each.stack) == finding.source and each.stack and history.is_user_code(each.stack[-1][0])
    }
    return len(refusers) == sum(map(len, history.planned_ranks(finding.job or "").values())) > 1

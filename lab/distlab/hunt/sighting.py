"""What the hunt saw in one run."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from distlab.history.history import History
from distlab.history.result import Finding, Verdict
from distlab.hunt.deeds import Deeds
from distlab.protocol.events import Collective, FileChanged, FileRead, JobEnded, Raised, Spawned
from distlab.trials.leads import Leads

_ABOUT_DIVIDING = re.compile(r"divisible|multiple of|divide .*evenly|evenly divide", re.IGNORECASE)
_WRITING_S = 0.25


@dataclass(frozen=True)
class Sighting:
    """What one run of a trial showed."""

    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    """Why it is unknown."""
    leads: Leads = field(default_factory=Leads)
    has_failed: bool = False
    """A job did not get to its end, so whatever comes later in it stayed hidden."""
    racing_writer: tuple[str, int] | None = None
    """The job and rank that wrote a file just as another rank looked for it, if the job then failed."""
    timed_out_after_s: float | None = None
    seconds: float = 0
    folder: str | None = None
    deeds: Deeds = field(default_factory=Deeds)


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

"""How much of a run its history holds."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from distlab.history import first_release
from distlab.history.batch_scripts import is_python
from distlab.history.history import History
from distlab.history.roster import Actor, Process
from distlab.protocol import events
from distlab.protocol.events import EvidenceLost, Probed
from distlab.protocol.message import Message
from distlab.protocol.reports import BulkData, Output

_START_UP_S = 1.0
FROM_THE_WATCHER = (
    events.Executed,
    events.FileChanged,
    events.FileAltered,
    events.FileLocked,
    events.FileRead,
    events.FileSeen,
    events.StaleAnswer,
    events.CaughtUp,
    events.AppendsLost,
    events.LockGivenTwice,
    events.Bound,
    events.Listened,
    events.Dialled,
    events.ConnectionBroke,
    events.LookupFailed,
    events.Ipv4Sought,
)


def recordable(is_watched: bool, of_checks: Iterable[type[Message]]) -> list[str]:
    """What `RunStarted.recorded` says of a new run."""
    kinds: list[type[Message]] = [*events.KINDS.values(), Output, BulkData, *of_checks]
    return sorted({kind.TAG for kind in kinds if is_watched or kind not in FROM_THE_WATCHER})


def was_recorded(history: History, kind: type[Message]) -> bool:
    """Whether having no such events means that nothing of the kind happened, losses aside."""
    run = history.run
    if run.recorded is not None:
        return kind.TAG in run.recorded
    return kind.TAG in first_release.RECORDED and (run.watched or kind not in FROM_THE_WATCHER)


def losses(history: History, kinds: Iterable[type[Message]], probes: Collection[str] = ()) -> list[EvidenceLost]:
    """What was lost of some kinds of evidence, and of all that some probes supply."""
    tags = {kind.TAG for kind in kinds}
    return [loss for loss in history.of(EvidenceLost) if loss.probe in probes or not tags.isdisjoint(loss.evidence)]


def has_run(history: History, probe: str) -> bool:
    return any(probe in event.probes for event in history.of(Probed))


def ranks_without(history: History, probe: str) -> list[Actor]:
    """The Python ranks that did their work with no such probe, as under `python -I` or `env -i`."""
    roster = history.roster
    probed = {roster.processes[event.process] for event in history.of(Probed) if probe in event.probes}
    with_probed_child = {ancestor for process in probed for ancestor in process.lineage()}
    return [
        roster.actor(rank.id)
        for job in history.of(events.JobStarted)
        for rank in history.ranks_of(job.job)
        if is_python(rank) and _did_its_work(history, rank) and rank not in with_probed_child
        if not any(each in probed and each.role != "launcher" for each in rank.lineage())
    ]


def _did_its_work(history: History, rank: Process) -> bool:
    """It succeeded, or the lab stopped it after it had had time to load a probe."""
    ending = history.ending(rank.job)
    if ending is not None and ending.was_stopped and rank.ended >= ending.time > rank.started + _START_UP_S:
        return True
    return rank.exit is not None and rank.exit.status == 0

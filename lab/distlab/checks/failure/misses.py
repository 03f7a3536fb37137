"""Ranks that looked for a file which only another node held, and went on without it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatch

from distlab.base.paths import is_within, shape_of
from distlab.base.words import name_ranks
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.files.private_disks import private_writes, sharing_fix
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.history.roster import Actor
from distlab.protocol.events import FileChanged, FileRead, FileSeen

_MOST_SHOWN = 5
_MAKING_IT_S = 1.0


@dataclass
class Miss:
    write: FileChanged
    """Of the file that was looked for, or of the first one in the folder that would have done."""
    looks: list[FileRead]

    @property
    def is_a_librarys_listing(self) -> bool:
        look = self.looks[0]
        return look.path != self.write.path and any("-packages/" in frame[0] for frame in look.stack)

    def seekers(self, history: History) -> list[Actor]:
        return list(dict.fromkeys(map(history.actor, self.looks)))

    def describe(self, history: History) -> str:
        seekers, look = self.seekers(history), self.looks[0]
        who = name_ranks(ranks_of(seekers)) if len(ranks_of(seekers)) > 1 else seekers[0]
        path, place = history.shorten(self.write.path), at(history.source(look.stack))
        if look.path == self.write.path:
            return f"{who} looked for {path}{place}, which was only on {self.write.node}'s disk"
        return f"{who} looked into {history.shorten(look.path)}{place}, and {path} was only on {self.write.node}'s disk"


def misses(history: History, job: str) -> list[Miss]:
    """What a shared disk would have shown. A node that makes its own copy, as of a cache, has missed nothing."""
    firsts, holders = _written(history)
    made = {(each.node, each.path): each.time for each in history.of(FileChanged) if each.how == "mkdir"}
    found: dict[str, Miss] = {}
    for look in history.of(FileRead):
        write = firsts.get(look.path)
        if write is None or look.node in holders[look.path] or look.time < write.time:
            continue
        is_listing = look.found and look.path != write.path
        is_about_to_make_it = 0 <= made.get((look.node, look.path), -1) - look.time < _MAKING_IT_S
        is_the_jobs = history.actor(look).job == job and history.user_frame(look.stack)
        if (is_listing or not look.found) and is_the_jobs and not is_about_to_make_it:
            if look.path not in found:
                found[look.path] = Miss(_first_match(look, firsts) or write, [])
            found[look.path].looks.append(look)
    return list(found.values())


def _first_match(look: FileRead, firsts: dict[str, FileChanged]) -> FileChanged | None:
    """A folder's first file may be a log or a picture, while a glob says what was wanted."""
    if not look.pattern:
        return None
    earlier = (each for path, each in firsts.items() if each.time <= look.time and path == each.path)
    return next(
        (each for each in earlier if is_within(each.path, look.path) and fnmatch(each.path, look.pattern)), None
    )


def _written(history: History) -> tuple[dict[str, FileChanged], dict[str, set[str]]]:
    """For each file and folder that a cluster might share: the first write in it, and the nodes that wrote there."""
    run = history.run
    never_shared = ("/tmp", "/var/tmp", "/dev/shm", f"{run.home}/.cache")
    firsts: dict[str, FileChanged] = {}
    holders: dict[str, set[str]] = defaultdict(set)
    for path, changes in sorted(private_writes(history).items(), key=lambda item: item[1][0].time):
        is_scratch = any(is_within(path, each) for each in never_shared) and not is_within(path, run.project)
        disk = next((each for each in (run.project, *run.private) if is_within(path, each)), None)
        if disk and not is_scratch and "/__pycache__/" not in path:
            place, nodes = path, {each.node for each in changes}
            while len(place) > len(disk):
                firsts.setdefault(place, changes[0])
                holders[place] |= nodes
                place = place.rpartition("/")[0]
    return firsts, holders


def miss_notes(history: History, job: str) -> list[Note]:
    # Libraries look into a job's output folder on every rank, and want nothing from it.
    meant = [each for each in misses(history, job) if not each.is_a_librarys_listing]
    distinct = {shape_of(miss.write.path): miss for miss in reversed(meant)}
    return [
        Note(
            kind="missing-on-node",
            message=f"{miss.describe(history)}. The job went on without it; {sharing_fix(history, miss.write.path)}",
            job=job,
            ranks=ranks_of(miss.seekers(history)),
            path=history.shorten(miss.write.path),
        )
        for miss in list(distinct.values())[:_MOST_SHOWN]
    ]


def with_misses(failed: FailedJob, finding: Finding) -> Finding:
    """The finding with the misses that came before it, or the miss in its place if that set the ranks apart."""
    history, found = failed.history, misses(failed.history, failed.job)
    miss = next((each for each in found if _parts_the_ranks(failed, finding, each)), None)
    if miss is None:
        for each in found[:2]:
            finding.evidence.append(f"{each.describe(history)}; {sharing_fix(history, each.write.path)}")
        return finding
    write = miss.write
    return failed.finding(
        "missing-on-node",
        f"{miss.describe(history)}; then {finding.message}",
        miss.seekers(history),
        path=history.shorten(write.path),
        source=history.source(miss.looks[0].stack),
        evidence=[f"{history.actor(write)} wrote it{at(history.source(write.stack))}", *finding.evidence],
        fix=sharing_fix(history, write.path),
    )


def _parts_the_ranks(failed: FailedJob, finding: Finding, miss: Miss) -> bool:
    """Some ranks read the file and the others did not find it, and the same two sides then fell out of step."""
    history, first = failed.history, failed.first
    is_out_of_step = finding.kind in ("left-early", "hang") or bool(failed.divergence and failed.divergence.odd_ranks)
    if not is_out_of_step and (first is None or first.cause != "lost-peer"):
        return False
    everyone = set(failed.ranks.values())
    seekers = everyone.intersection(miss.seekers(history))
    finders = everyone.intersection(
        history.actor(each)
        for each in (*history.of(FileRead), *history.of(FileSeen))
        if each.found and each.node == miss.write.node and is_within(each.path, miss.looks[0].path)
    )
    blamed = {actor for rank, actor in failed.ranks.items() if rank in finding.ranks}
    return bool(seekers and finders) and seekers | finders == everyone and blamed in (seekers, finders, everyone)

"""A restart that goes wrong because only some nodes' disks hold the checkpoint, or none does any more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.failure.pod_notes import is_on_no_volume
from distlab.checks.files.outside import as_typed, folders_outside
from distlab.checks.files.private_disks import sharing_fix
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.checks.resume.restarts import Restart
from distlab.checks.resume.saves import first_looks, source_of
from distlab.checks.resume.state import Difference
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import FileAltered, FileChanged, FileRead, FileSeen
from distlab.scenario.model.scenario import Scenario


def keeps_nodes_apart(history: History) -> bool:
    """Whether no node came near a file that another changed in the job's folders. Then sharing changes nothing."""
    areas = [history.run.project, *folders_outside(history)]
    changers: dict[str, set[str]] = defaultdict(set)
    own_folders = set()
    for change in (*history.of(FileChanged), *history.of(FileAltered)):
        if change.how == "mkdir":
            own_folders.add((change.node, change.path))
        elif any(is_within(change.path, each) for each in areas) and "/__pycache__/" not in change.path:
            changers[change.path].add(change.node)
    lookers: dict[str, set[str]] = defaultdict(set)
    for look in (*history.of(FileRead), *history.of(FileSeen)):
        if look.how != "test" or (look.node, look.path) not in own_folders:
            lookers[look.path].add(look.node)

    def nodes_near(path: str) -> Iterator[str]:
        for place in (path, *map(str, PurePosixPath(path).parents)):
            yield from (*changers.get(place, ()), *lookers.get(place, ()))

    return all(len(set(nodes_near(path))) == 1 for path in changers)


def lost_with_its_pod(scenario: Scenario, restart: Restart) -> Finding | None:
    """Given that the restart went wrong."""
    history, writes = restart.life.history, [each for save in restart.saves for each in save.writes]
    if restart.loads or not writes or not all(is_on_no_volume(scenario, history, each.path) for each in writes):
        return None
    short, source = history.shorten(writes[-1].path), source_of(history, writes[-1])
    return Finding(
        kind="not-resumed",
        message=f"restarted, the job had no checkpoint: it saves {short}{at(source)}, which no volume holds",
        ranks=ranks_of([history.actor(writes[-1])]),
        path=short,
        source=source,
        fix="save on a volume that all pods mount, such as a claim with ReadWriteMany",
    )


def missing_checkpoint(restart: Restart) -> Finding | None:
    """Given that the restart went wrong. A job that hands the checkpoint on from rank 0 needs it nowhere else."""
    life, history = restart.life, restart.life.history
    writes = [each for save in restart.saves for each in save.writes]
    nodes = {each.node for each in history.ranks_of(life.job) if life.began <= each.started < life.ended}
    opened = {each.path for each in restart.loads}
    for write in sorted(writes, key=lambda each: each.path in opened)[::-1]:
        holders = {each.node for each in writes if each.path == write.path}
        if history.disk(write.node, write.path) == "shared" or not nodes - holders:
            continue
        if finding := _wanted_elsewhere(restart, write, holders):
            return finding
    return None


def _on_holders_too(restart: Restart, holders: set[str]) -> list[Difference]:
    """What is wrong where the file is, and so has another cause."""
    return [each for each in restart.differences if any(restart.life.nodes[rank] in holders for rank in each.ranks)]


def _wanted_elsewhere(restart: Restart, write: FileChanged, holders: set[str]) -> Finding | None:
    life, history, path = restart.life, restart.life.history, write.path
    readers = [history.actor(each) for each in restart.loads if each.path == path and each.node in holders]
    looks = [each for each in first_looks(life) if each.node not in holders and is_within(path, each.path)]
    misses = [each for each in looks if each.path == path and not each.found]
    others = _on_holders_too(restart, holders) if restart.loads else []
    is_worse_elsewhere = any(each.ranks and each not in others for each in restart.differences)
    if readers:
        # Every rank runs the same lines, so the others found nothing to open.
        is_read_by_all = len(set(readers)) > len(holders)
        lists = searches_among(looks, [each.path for save in restart.saves for each in save.writes])
        misses = misses or (lists if is_read_by_all or len(life.nodes) == len(set(life.nodes.values())) else [])
        is_the_cause = (misses or is_read_by_all) and (not others or (bool(misses) and is_worse_elsewhere))
    else:
        # A file that only marks a checkpoint as whole is looked for, and never opened.
        is_the_cause = bool(misses) and (not restart.loads or is_worse_elsewhere)
    if not is_the_cause:
        return None
    actors = [history.actor(each) for each in misses]
    ranks = ranks_of(actors) or [rank for rank, node in life.nodes.items() if node not in holders]
    short, source = history.shorten(path), _line_of_search(history, misses) if misses else None
    who = name_ranks(ranks) if ranks else "the other nodes' ranks"
    found, loaded_at = "", None
    if readers:
        loaded_at = history.source(next(each for each in restart.loads if each.path == path).stack)
        has_resumed = all(rank in life.steps for rank in ranks_of(readers))
        deed = f"resumed from it{at(loaded_at)}" if has_resumed else f"opened it{at(loaded_at)} and took no step"
        found = f", while {name_ranks(ranks_of(readers))} {deed}"
    missed = f"{who} did not find {as_typed(history, path)}{at(source)}"
    besides = [f"also where the file is, and so for another reason: {each.text}" for each in others]
    return Finding(
        kind="missing-on-node",
        message=f"restarted, {missed}, which is only on {min(holders)}'s disk{found}",
        ranks=ranks,
        nodes=nodes_of(actors) or sorted(set(life.nodes.values()) - holders),
        path=short,
        source=source or loaded_at,
        evidence=[f"{history.actor(write)} wrote it{at(source_of(history, write))}", *besides],
        consequences=[each.text for each in restart.differences if each not in others],
        fix=sharing_fix(history, path),
    )


def searches_among(looks: list[FileRead], saved: list[str]) -> list[FileRead]:
    """Of the looks at folders above a checkpoint, those that may have been for it. The likeliest is first."""
    searches = [each for each in looks if _may_be_a_search(each, saved)]
    # A job makes sure of its folder before it looks into it.
    return sorted(searches, key=lambda each: (len(each.path), bool(each.pattern), _is_own(each), each.time))[::-1]


def _may_be_a_search(look: FileRead, saved: list[str]) -> bool:
    if look.how != "list":
        return not look.found and not any(frame[2] in ("makedirs", "mkdir") for frame in look.stack[-1:])
    if not look.pattern:
        return True
    parts = PurePosixPath(look.pattern).parts
    wanted = next((each for each in parts if each != "**" and set(each) & set("*?[")), parts[-1])
    below = (PurePosixPath(each).relative_to(look.path) for each in saved if is_within(each, look.path))
    return any(fnmatchcase(name, wanted) for each in below for name in each.parts)


def _is_own(look: FileRead) -> bool:
    return not any("-packages/" in frame[0] for frame in look.stack)


def _line_of_search(history: History, searches: list[FileRead]) -> str | None:
    """Libraries list the project and the folders above it for many reasons, and a wrong line is worse than none."""
    for look in searches:
        is_vague = is_within(history.run.project, look.path) and not (look.pattern or _is_own(look))
        if not is_vague and (source := history.source(look.stack)) and not source.startswith("<"):
            return source
    return None

"""A restart that goes wrong because only some nodes' disks hold the checkpoint, or none does any more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from distlab.base.paths import is_within
from distlab.base.words import name_ranks
from distlab.checks.failure.pod_notes import is_on_no_volume
from distlab.checks.files.private_disks import sharing_fix
from distlab.checks.naming_ranks import at, nodes_of, ranks_of
from distlab.checks.resume.restarts import Restart
from distlab.checks.resume.saves import first_looks, source_of
from distlab.history.history import History
from distlab.history.result import Finding
from distlab.protocol.events import FileAltered, FileChanged, FileRead, FileSeen
from distlab.scenario.model.scenario import Scenario


def keeps_nodes_apart(history: History) -> bool:
    """Whether no node came near a file that another changed in the project. Then to share the disk changes nothing."""
    changers: dict[str, set[str]] = defaultdict(set)
    own_folders = set()
    for change in (*history.of(FileChanged), *history.of(FileAltered)):
        if change.how == "mkdir":
            own_folders.add((change.node, change.path))
        elif is_within(change.path, history.run.project) and "/__pycache__/" not in change.path:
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
    wrong = {life.nodes[rank] for each in restart.differences for rank in each.ranks}
    for write in writes[::-1]:
        holders = {each.node for each in writes if each.path == write.path}
        if history.disk(write.node, write.path) == "shared" or not nodes - holders:
            continue
        if finding := _wanted_elsewhere(restart, write, holders, wrong):
            return finding
    return None


def _wanted_elsewhere(restart: Restart, write: FileChanged, holders: set[str], wrong: set[str]) -> Finding | None:
    life, history, path = restart.life, restart.life.history, write.path
    readers = [history.actor(each) for each in restart.loads if each.path == path and each.node in holders]
    looks = [each for each in first_looks(life) if each.node not in holders and is_within(path, each.path)]
    misses = [each for each in looks if each.path == path and not each.found]
    if readers:
        # Every rank runs the same lines, so the others found nothing to open.
        is_read_by_all = len(set(readers)) > len(holders)
        lists = [each for each in looks if each.how == "list" or not each.found]
        misses = misses or (lists if is_read_by_all or len(life.nodes) == len(set(life.nodes.values())) else [])
        is_the_cause = (misses or is_read_by_all) and wrong.isdisjoint(holders)
    else:
        is_the_cause = bool(misses) and not restart.loads
    if not is_the_cause:
        return None
    actors = [history.actor(each) for each in misses]
    ranks = ranks_of(actors) or [rank for rank, node in life.nodes.items() if node not in holders]
    short, source = history.shorten(path), history.source((misses or restart.loads)[0].stack)
    who = name_ranks(ranks) if ranks else "the other nodes' ranks"
    found = f", while {name_ranks(ranks_of(readers))} went on from it" if readers else ""
    return Finding(
        kind="missing-on-node",
        message=f"restarted, {who} did not find {short}{at(source)}, which is only on {min(holders)}'s disk{found}",
        ranks=ranks,
        nodes=nodes_of(actors) or sorted(set(life.nodes.values()) - holders),
        path=short,
        source=source,
        evidence=[f"{history.actor(write)} wrote it{at(source_of(history, write))}"],
        fix=sharing_fix(history, path),
    )

"""Once the jobs have ended: what they wrote and what they read."""

from __future__ import annotations

import os
import re
from pathlib import Path

from distlab.base.paths import absolute, compile_pattern, shorten
from distlab.cluster.cluster import LiveCluster
from distlab.execution.recorder import Recorder
from distlab.history.file_lives import FOLDER_CHANGES
from distlab.history.folder import RunFolder
from distlab.history.observations import Observations
from distlab.protocol.events import FileAltered, FileChanged, FileKept, LabTrouble, Linked, Remark, RunStarted
from distlab.protocol.message import Message
from distlab.protocol.reports import FilePiece
from distlab.protocol.requests import CountMemoryKills, SendFiles, SendReads
from distlab.scenario.model.scenario import Scenario

LARGEST_STORED_FILE = 100_000_000


def _under(folders: list[str]) -> list[str]:
    return [f"{re.escape(folder)}(?:/.*)?\\Z" for folder in folders]


def links_in_patterns(observations: Observations, run: RunStarted) -> list[Linked]:
    """The project's links that a check's patterns go through. A rank may write to their targets directly."""
    links = []
    for pattern in observations.file_patterns:
        path = Path(absolute(pattern, run.project, run.home))
        for step in (each for each in (path, *path.parents) if Path(run.project) in each.parents):
            if os.path.islink(step):
                links.append(Linked(link=str(step), target=os.path.realpath(step)))
    return links


def checked_paths(scenario: Scenario, observations: Observations, run: RunStarted) -> str:
    """A regex for the paths that checks may blame a line of code for."""
    patterns = list(observations.file_patterns)
    patterns += filter(None, (trigger.file or trigger.writing for trigger in scenario.triggers))
    regexes = [compile_pattern(pattern, run.project, run.home).pattern for pattern in patterns]
    return "|".join(f"(?:{each})" for each in [*_under([run.project, *run.shared]), *regexes])


def collect_files(checked: str, cluster: LiveCluster, recorder: Recorder, folder: RunFolder) -> None:
    history, run = recorder.history, recorder.history.run
    disks = [disk.path for disk in cluster.plan.disks]
    # Temporary files and caches are listed, and stored only if a check is about them.
    is_scratch = "|".join(_under(["/tmp", "/var/tmp", "/dev/shm", f"{run.home}/.cache"]))
    stored = f"{checked}|(?!{is_scratch})"
    files = str(folder.files.relative_to(folder.path))
    senders: dict[tuple[str, str], str] = {}
    unmasked: dict[tuple[str, str], bytes] = {}

    def on_file(node: str, piece: Message) -> bool:
        if isinstance(piece, FilePiece):
            store(node, piece, piece.payload)
        return isinstance(piece, FilePiece)

    def store(node: str, piece: FilePiece, data: bytes) -> None:
        path = os.path.normpath(piece.path)
        key = (history.disk(node, path), path)
        if senders.setdefault(key, node) != node or not path.startswith("/"):
            return
        place = _place_in(files, key[0], recorder.secrets.mask(shorten(path, run.project)))
        # A secret can straddle two pieces, so each piece's end waits for the next.
        data = recorder.secrets.mask_bytes(unmasked.pop(key, b"") + data)
        if not piece.is_last and recorder.secrets.longest:
            data, unmasked[key] = data[: -recorder.secrets.longest], data[-recorder.secrets.longest :]
        is_stored = piece.has_content and _append(f"{folder.path}/{place}", data)
        if piece.is_last:
            recorder.add(FileKept(disk=key[0], path=path, size=piece.size, stored=place if is_stored else None))

    for disk in [*cluster.plan.nodes, *(["shared"] if run.shared else [])]:
        (folder.files / disk).mkdir(parents=True, exist_ok=True)
    wanted = SendFiles(stored=stored, largest=LARGEST_STORED_FILE, folders=disks)
    with cluster.connection.handling(on_file):
        replies = cluster.connection.ask_all(cluster.plan.nodes, wanted)
    if any(reply.is_full for reply in replies.values()):
        recorder.add(Remark(kind="full-disk", message="the disk that holds the nodes' files is full"))


def _place_in(files: str, disk: str, path: str) -> str:
    """A file of the project keeps its relative path, and any other goes under `_root`."""
    return f"{files}/{disk}/_root{path}" if path.startswith("/") else f"{files}/{disk}/{path}"


def _append(place: str, data: bytes) -> bool:
    try:
        try:
            file = open(place, "ab")  # noqa: SIM115
        except FileNotFoundError:
            os.makedirs(os.path.dirname(place))
            file = open(place, "ab")  # noqa: SIM115
    except OSError as error:
        if error.errno in (28, 122):  # The disk or the quota is full.
            raise
        return False
    with file:
        file.write(data)
    return True


def collect_memory_kills(cluster: LiveCluster, recorder: Recorder) -> None:
    """Some kernels end a whole pod that is out of memory, and others only its largest process."""
    if cluster.spread:
        for node, kills in cluster.connection.ask_all(cluster.plan.nodes, CountMemoryKills()).items():
            if kills.count:
                reason = f"the kernel killed a process of {node} for want of memory; {cluster.spread.memory_advice}"
                recorder.add(LabTrouble(reason=reason, code="out-of-memory"))


def collect_reads(cluster: LiveCluster, recorder: Recorder) -> None:
    """Agents hold every read back, and now hand over those of paths that the run changed."""
    history = recorder.history
    changes = (*history.of(FileChanged), *history.of(FileAltered))
    # Libraries make folders of their own on every node, and look for them first.
    paths = {each.path for each in changes if each.how not in FOLDER_CHANGES or history.is_in_jobs_folders(each.path)}
    if paths:
        folders = {os.path.dirname(path) for path in paths}
        cluster.connection.ask_all(cluster.plan.nodes, SendReads(paths=list(paths | folders)))

"""Finds a life's checkpoints among the files that it wrote, and what a later life made of them."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from distlab.base.paths import is_within, shape_of
from distlab.checks.files.outside import SURE_ENDING, WRITES, folders_outside, is_scratch, is_serialised
from distlab.checks.resume.lives import Life
from distlab.history.file_lives import REMOVALS
from distlab.history.history import History
from distlab.protocol.events import FileChanged, FileRead, FileSeen
from distlab.protocol.resume import SoughtCheckpoint, StateTaken
from distlab.protocol.stacks import lists_for_imports

_LIKELY_NAME = re.compile(r"\.(bin|pkl|pickle|npz|tar|h5|msgpack)$|ckpt|checkpoint|snapshot")
_NO_STATE = re.compile(r"\.(log|csv|jsonl|png|jpg|svg|pdf|html|md|pyc|lock)$|tfevents")


@dataclass
class Save:
    """What the ranks wrote between two steps."""

    step: int
    writes: list[FileChanged]
    """The last write of each file that was there afterwards, by rank and then in order."""
    main_file: FileChanged
    has_optimizer: bool
    has_model: bool
    is_in_background: bool

    @property
    def shapes(self) -> set[str]:
        return {shape_of(each.path) for each in self.writes}


def saves_of(life: Life, takes_any_file: bool = False) -> list[Save]:
    """Jobs write predictions and logs too, so only the saves that look most like checkpoints count."""
    history = life.history
    taken = [(life.step_at(each), each) for each in history.of(StateTaken) if life.has(each)]
    changes = [each for each in history.of(FileChanged) if life.has(each) and not each.failed]
    serialised = {shape_of(each.path) for each in changes if is_serialised(each)}
    outside = folders_outside(history)
    trainers = {each.process for each in life.trainees}
    files: dict[int, dict[tuple[str, str], FileChanged]] = defaultdict(dict)
    for change in changes:
        step, place = life.step_at(change), (history.disk(change.node, change.path), change.path)
        if change.thread or change.process not in trainers:
            step = max((at for at, each in taken if each.time <= change.time), default=step)
        if change.how in (*WRITES, *REMOVALS):
            files[step].pop(place, None)
        if change.how in WRITES and _may_hold_state(history, change.path, outside):
            files[step][place] = change
            serialised |= {shape_of(change.path)} if shape_of(change.origin or "") in serialised else set()
    saves = []
    for step, written in sorted(files.items()):
        writes = sorted(written.values(), key=lambda each: history.actor(each).rank or 0)
        sure = [each for each in writes if shape_of(each.path) in serialised or SURE_ENDING.search(each.path)]
        likely = sure or [each for each in writes if _LIKELY_NAME.search(history.shorten(each.path).lower())]
        kinds = {each.is_of_optimizer for at, each in taken if at == step}
        if step and (likely := likely or (writes if takes_any_file or True in kinds else [])):
            is_aside = any(each.thread or each.process not in trainers for each in likely)
            saves.append(Save(step, writes, likely[0], True in kinds, False in kinds, is_aside))
    return [each for each in saves if each.has_optimizer] or [each for each in saves if each.has_model] or saves


def meant_for_resuming(life: Life, saves: list[Save]) -> list[Save]:
    """A job may also keep its best model, which it never resumes from."""
    sought = {shape_of(each.path) for each in first_looks(life) if each.how != "list"}
    others = [each for each in saves if any(_is_a_checkpoint_but_no_best(life.history, x.path) for x in each.writes)]
    return [each for each in saves if each.shapes & sought] or others or saves


def _is_a_checkpoint_but_no_best(history: History, path: str) -> bool:
    return has_a_checkpoints_name(history, path) and "best" not in history.shorten(path).lower()


def has_a_checkpoints_name(history: History, path: str) -> bool:
    is_named_so = SURE_ENDING.search(path) or _LIKELY_NAME.search(history.shorten(path).lower())
    return bool(is_named_so) and _may_hold_state(history, path)


def sorts_before(newer: Save, older: Save) -> bool:
    """As `step-10` does before `step-5`."""
    own, other = newer.main_file.path, older.main_file.path
    numbers = zip(re.findall(r"\d+", own), re.findall(r"\d+", other), strict=False)
    first = next(((int(a), int(b)) for a, b in numbers if a != b), None)
    is_counted = first is not None and first[0] > first[1] and not re.search(r"\d\.\d", posixpath.basename(own))
    return shape_of(own) == shape_of(other) and own < other and is_counted


def _may_hold_state(history: History, path: str, outside: Sequence[str] = ()) -> bool:
    if _NO_STATE.search(path):
        return False
    is_the_jobs = history.is_in_jobs_folders(path) or any(is_within(path, each) for each in outside)
    return is_the_jobs or (bool(SURE_ENDING.search(path)) and not is_scratch(history, path))


def first_looks(life: Life) -> list[FileRead]:
    """Those from before a rank's first step. Later ones are for removing old checkpoints, or loading the best."""
    looks = (*life.history.of(FileRead), *life.history.of(FileSeen))
    early = (each for each in looks if life.has(each) and not life.step_at(each) and not _is_for_an_import(each))
    return sorted(early, key=lambda each: each.time)


def _is_for_an_import(look: FileRead) -> bool:
    """Stored runs may have such listings."""
    return look.how == "list" and any(lists_for_imports(frame[0]) for frame in look.stack[-1:])


def loads(life: Life, saves: list[Save]) -> list[FileRead]:
    paths = {each.path for save in saves for each in save.writes}
    return [each for each in first_looks(life) if each.found and each.how in ("open", "hold") and each.path in paths]


def search_for(life: Life, saves: list[Save]) -> FileRead | SoughtCheckpoint | None:
    """A sign that a life was meant to resume. One that clears its folder out was not."""
    history = life.history
    files = {save.main_file.path for save in saves}
    removals = (each for each in history.of(FileChanged) if each.how in REMOVALS and each.path in files)
    if any(life.has(each) and not life.step_at(each) for each in removals):
        return None
    shapes, folders = set(map(shape_of, files)), set(map(posixpath.dirname, files))
    for look in first_looks(life):
        # Libraries list a folder to warn that it is not empty, or to number a new one.
        own_frames = [frame for frame in look.stack if "-packages/" in frame[0]] == []
        is_a_search = look.how == "list" and look.path in folders and own_frames and look.path != history.run.project
        if is_a_search or (look.how != "list" and shape_of(look.path) in shapes):
            return look
    names = set(map(posixpath.basename, files))
    for miss in history.of(SoughtCheckpoint):
        folder, name = posixpath.split(miss.path)
        is_near = name in names or (folder in folders and not re.search("pre_?train|init", name))
        if life.has(miss) and is_near:
            return miss
    return None


def name_of(history: History, save: Save) -> str:
    return history.shorten(save.main_file.path)


def source_of(history: History, write: FileChanged) -> str | None:
    """Only the first few writes of a kind have their stack."""
    alike = (each for each in history.of(FileChanged) if each.stack and shape_of(each.path) == shape_of(write.path))
    return history.source(write.stack or next((each.stack for each in alike), []))

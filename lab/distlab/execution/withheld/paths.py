"""A file, a folder or a module of the caller's that a failed process wanted."""

from __future__ import annotations

import ast
import contextlib
import glob
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator

from distlab.execution.withheld.failure import Failure, Lack
from distlab.execution.withheld.sight import Sight
from distlab.execution.withheld.trail import Trail, answers_at
from distlab.execution.withheld.user_code import Code, read_source
from distlab.protocol.events import FileRead
from distlab.runtimes.namespaces.foreign_files import first_foreign

_NO_MODULE = re.compile(r"No module named '?([\w.]+)|cannot import name '(\w+)' from '([\w.]+)' \(unknown location")
_WRITING = re.compile(r"""open\(.*['"][wax][bt+]*['"]|\.(write_\w+|mkdir|makedirs|save\w*|to_\w+|touch|copy\w*)\(""")
_REFUSED = re.compile(r"\[Errno (2|13|30)\]")
_UNMAPPED = re.compile(r"Value too large for (defined )?data type")
_MOST_NEIGHBOURS, _MOST_PER_FOLDER = 3000, 200


def lacked_path(failure: Failure, sight: Sight) -> Lack | None:
    for path in itertools.chain(_module_files(failure), failure.named_paths, _looked_for(failure)):
        if cure := sight.cure(path):
            return Lack(failure.history.shorten(path), cure)
    return _place_to_write(failure, sight)


def _module_files(failure: Failure) -> Iterator[str]:
    for missing in _NO_MODULE.finditer(failure.text):
        name = (missing[1] or f"{missing[3]}.{missing[2]}").replace(".", "/")
        for folder in failure.import_path:
            stem = os.path.join(folder, name)
            yield from (f"{stem}.py", *glob.glob(f"{glob.escape(stem)}.*so"))
            # A folder that holds the project is in the nodes too, but empty.
            for package in (stem, *([os.path.dirname(stem)] if "/" in name else [])):
                yield from (os.path.dirname(each) for each in glob.glob(f"{glob.escape(package)}/*.py")[:1])
                yield f"{package}/__init__.py"


def neighbours(sight: Sight) -> list[str]:
    """What the nodes lack nearest to the project. A job may have tested for these, and not named them."""
    found, waiting = list(sight.hidden), deque([*sight.surroundings()[:3], *sight.hidden])
    while waiting and len(found) < _MOST_NEIGHBOURS:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            for entry in itertools.islice(listing, _MOST_PER_FOLDER):
                if not sight.is_given(entry.path):
                    found.append(entry.path)
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                        waiting.append(entry.path)
    return [path for path in found if not sight.is_runs_own(path)]


def _looked_for(failure: Failure) -> Iterator[str]:
    history = failure.history
    misses = [each for each in history.of(FileRead) if not each.found and history.actor(each) == failure.actor]
    misses = [each for each in misses if each.time <= failure.time and os.path.exists(each.path)][-20:]
    code = Code(failure, [each.stack for each in misses])
    for miss in misses:
        trail = Trail(code, answers_at(code, miss.stack))
        if trail.decided_the_stop() or trail.was_used_as_empty() or _holds_the_variable(failure, miss.path):
            yield miss.path


def _holds_the_variable(failure: Failure, path: str) -> bool:
    """As a `.env` file does. Only its names are looked at."""
    key = re.fullmatch(r"KeyError: '(\w+)'", failure.lines[0]) if failure.lines else None
    is_settings = key and ".env" in os.path.basename(path)
    return bool(key and is_settings and re.search(rf"(?m)^\s*(export )?{key[1]}\s*=", read_source(path)))


def _place_to_write(failure: Failure, sight: Sight) -> Lack | None:
    """A new file or folder, which the caller could have made beside the project."""
    if not (failure.raised and failure.raised.filename and _REFUSED.search(failure.text)):
        return None
    path = failure.named_paths[0]
    folder = os.path.dirname(path)
    lines = (ast.unparse(each) for each in Code(failure, []).failing if isinstance(each, ast.Call))
    if sight.is_runs_own(path) or not os.access(folder, os.W_OK) or not any(map(_WRITING.search, lines)):
        return None
    is_sealed = folder in sight.surroundings() and not sight.is_given(folder)
    cure = sight.mounting(folder) if is_sealed else sight.cure(folder)
    return Lack(f"the folder {failure.history.shorten(folder)}", cure) if cure else None


def unwritable_path(failure: Failure, sight: Sight) -> Lack | None:
    """What an overlay in a user namespace cannot change, and was too much to copy ahead."""
    if failure.history.run.runtime != "namespaces" or not _UNMAPPED.search(failure.text):
        return None
    foreign = next(filter(None, map(first_foreign, [*failure.named_paths, sight.project])), None)
    if foreign is None:
        return None
    return Lack(
        f"the right to change {failure.history.shorten((failure.named_paths or [foreign])[0])}",
        "it belongs to another group or user, and there were too many such files to copy. Leave out what the job does "
        "not need with --hide, make that group your first with `newgrp`, or use --runtime docker",
    )

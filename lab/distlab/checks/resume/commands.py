"""What the command that resumes says, beside the job's own."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from distlab.base.paths import is_within
from distlab.checks.resume.saves import Save

_NUMBER = re.compile(r"[\d.]+(e-?\d+)?")
_OF_THE_PLAN = re.compile(r"epoch|step|iter|lr|rate|warm|sched|batch", re.IGNORECASE)
_OF_THE_PLACE = re.compile(r"resum|start|from|load|restor|ckpt|checkpoint", re.IGNORECASE)


def keeps_the_plan(own: Sequence[str], other: Sequence[str]) -> bool:
    """False if the other command may ask for another length or schedule."""
    before, after = _numbers(own), _numbers(other)
    added = (name for name, _ in after - before)
    return not before - after and not any(_OF_THE_PLAN.search(x) and not _OF_THE_PLACE.search(x) for x in added)


def _numbers(words: Sequence[str]) -> Counter[tuple[str, str]]:
    """The settings that are numbers, each with the option before it, if any."""
    found = Counter[tuple[str, str]]()
    for earlier, word in zip(["", *words], words, strict=False):
        name, _, value = word.rpartition("=")
        if _NUMBER.fullmatch(value):
            found[name or (earlier if earlier.startswith("-") else ""), value] += 1
    return found


def named_saves(saves: list[Save], words: Sequence[str], project: str) -> list[Save]:
    """Those whose file or folder is the most particular that the command names. Empty if it names none."""
    paths = {posixpath.normpath(posixpath.join(project, word.rpartition("=")[2])) for word in words}
    choices = ([each for each in saves if any(is_within(x.path, path) for x in each.writes)] for path in sorted(paths))
    return min(filter(None, choices), key=len, default=[])

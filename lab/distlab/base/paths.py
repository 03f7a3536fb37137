"""Paths and path patterns as a scenario spells them."""

from __future__ import annotations

import posixpath
import re
from functools import lru_cache


def absolute(path: str, project: str, home: str) -> str:
    """Where a path that is relative to the project, absolute or under `~` lies on a node."""
    if path == "~" or path.startswith("~/"):
        path = home + path[1:]
    # normpath keeps exactly two leading slashes, which on Linux mean the same as one.
    return posixpath.normpath(posixpath.join(project, path)).replace("//", "/")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def shorten(path: str, project: str) -> str:
    """A path as the user would write it: relative to the project if it is in there."""
    if not is_within(path, project):
        return path
    return posixpath.normpath(path[len(project) :].lstrip("/"))


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str, project: str, home: str) -> re.Pattern[str]:
    """A regex for absolute paths: `*` stays in a folder, `**` crosses, a folder covers all below it."""
    whole = absolute(pattern, project, home)
    # The project's and the home's own names are never patterns, whatever letters they hold.
    literal = max((root for root in (project, home, "") if is_within(whole, root or "/")), key=len)
    wildcards = {"/**/": "/(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(/\*\*/|\*\*|\*|\?|\[[^]/]+\])", whole[len(literal) :])
    body = "".join(
        wildcards.get(part) or (_character_class(part) if index % 2 else re.escape(part))
        for index, part in enumerate(parts)
    )
    itself = (re.escape(literal) + body).removesuffix("/")
    return re.compile(f"{itself}(?:/.*)?\\Z", re.DOTALL)


def _character_class(part: str) -> str:
    negated = part[1] == "!" and len(part) > 3
    letters = re.sub(r"([\\\[^&~|])", r"\\\1", part[1 + negated : -1])
    choice = f"[{'^/' if negated else ''}{letters}]"
    try:
        re.compile(choice)
    except re.error:
        return re.escape(part)
    return f"(?:{choice}|{re.escape(part)})"


def matches(pattern: str, path: str, project: str, home: str) -> bool:
    return compile_pattern(pattern, project, home).match(path) is not None


def shape_of(path: str) -> str:
    """Files that differ only in their numbers, as checkpoints do, make one finding."""
    return re.sub(r"\d+", "0", path)

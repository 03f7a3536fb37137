"""The lab's own files for a user's image, and what is found out there. The image needs only a Python."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE
from distlab.runtimes.base import PACKAGE_FOLDER, System

PYTHONS = ("python", "python3")
DESCRIBING = [
    "-B",
    f"{PACKAGE}/runtimes/describe_image.py",
    *(f"{PACKAGE}/{x}" for x in ("agent", "probe", "protocol")),
]
"""The arguments with which an image's Python describes the image, and compiles what every process loads."""
_OLDEST_PYTHON = [3, 10]
_IMAGES_KEPT = 20


class UnfitPython(Exception):
    """Says why, and another of PYTHONS may do."""


def source_files() -> dict[str, bytes]:
    """By their paths in a node."""
    files = (path.relative_to(PACKAGE_FOLDER) for path in sorted(PACKAGE_FOLDER.rglob("*.py")))
    return {f"{PACKAGE}/{file}": (PACKAGE_FOLDER / file).read_bytes() for file in files if file.parts[0] != "bundled"}


def read_description(python: str, output: str) -> dict[str, Any]:
    _, mark, described = output.rpartition("\nDESCRIPTION ")
    if not mark:
        raise UnfitPython(f"{python} failed: {output.strip()[-300:]}")
    found: dict[str, Any] = json.loads(described.splitlines()[0])
    if found["version"] < _OLDEST_PYTHON:
        raise UnfitPython("{} is {}.{}".format(python, *found["version"]))
    if found["lacking"]:
        raise UnfitPython(f"{python} cannot import {', '.join(found['lacking'])}")
    return found


def no_python(name: str, refusals: list[str]) -> LabError:
    why = "; ".join(refusals) or "it has neither `python` nor `python3`"
    return LabError(f"{name} needs Python 3.10 or later on the PATH that its ENV sets, and {why}")


def image_system(image: str, variables: Mapping[str, str], found: dict[str, Any]) -> System:
    if found["user_base"]:
        # The nodes' home folder is at the caller's path, and what `pip install --user` left is not.
        variables = {**variables, "PYTHONUSERBASE": found["user_base"]}
    return System(
        python=found["executable"],
        import_path=tuple(found["path"]),
        libraries=tuple(dict.fromkeys(f"{prefix}/{lib}" for prefix in found["prefixes"] for lib in ("lib", "bin"))),
        variables=tuple(variables.items()),
        image=image,
        user=tuple(found["user"]),
        faketime=next(iter(found["faketime"]), None),
    )


def cache_file(caller: Caller, name: str) -> Path:
    return caller.path(caller.variables.get("XDG_CACHE_HOME") or "~/.cache") / "distlab" / "images" / name


def keep(file: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_IMAGES_KEPT]:
            old.unlink()
        (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(content)
        draft.replace(file)

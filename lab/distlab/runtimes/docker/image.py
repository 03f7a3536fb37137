"""A user's image as a system for nodes. It needs only a Python: the lab's own files are copied in."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import APIError

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE
from distlab.runtimes.base import PACKAGE_FOLDER, System
from distlab.runtimes.docker.one_off_container import one_off_container

_OLDEST_PYTHON = [3, 10]
_IMAGES_KEPT = 20
_DESCRIBE = f"{PACKAGE}/runtimes/docker/describe_image.py"
_COMPILED = [f"{PACKAGE}/{part}" for part in ("agent", "probe", "protocol")]


@dataclass(frozen=True)
class Image:
    system: System
    kit: bytes
    """A tar archive of the lab's own files, compiled by the image's Python."""


def examine(api: Any, name: str, details: dict[str, Any]) -> Image:
    """Raises LabError if nodes cannot run in the image."""
    engine_arch = api.version()["Arch"]
    if details.get("Architecture", engine_arch) != engine_arch:
        raise LabError(
            f"{name} is for {details['Architecture']} and the engine is on {engine_arch}. "
            f"Emulated processes cannot be watched; use an image for linux/{engine_arch}"
        )
    sources = _sources()
    # One file for each image, which another version of the lab replaces.
    file = _cache_folder(api.caller) / details["Id"].rpartition(":")[2]
    version = hashlib.sha256(sources).hexdigest().encode()
    with contextlib.suppress(OSError, ValueError, zlib.error):
        made_by, described, kit = file.read_bytes().split(b"\n", 2)
        if made_by == version:
            return Image(_system(details, json.loads(described)), zlib.decompress(kit))
    found, kit = _look_inside(api, name, details["Id"], sources)
    _keep(file, b"\n".join([version, json.dumps(found).encode(), zlib.compress(kit, 1)]))
    return Image(_system(details, found), kit)


def _cache_folder(caller: Caller) -> Path:
    return caller.path(caller.variables.get("XDG_CACHE_HOME") or "~/.cache") / "distlab" / "images"


def _keep(file: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_IMAGES_KEPT]:
            old.unlink()
        (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(content)
        draft.replace(file)


def _look_inside(api: Any, name: str, image: str, sources: bytes) -> tuple[dict[str, Any], bytes]:
    refusals = []
    for python in ("python", "python3"):
        try:
            with one_off_container(api, image, [python, "-B", _DESCRIBE, *_COMPILED], sources) as done:
                _, mark, described = done.output.rpartition("\nDESCRIPTION ")
                if not mark:
                    refusals.append(f"{python} failed: {done.output.strip()[-300:]}")
                    continue
                found = json.loads(described.splitlines()[0])
                if found["version"] < _OLDEST_PYTHON:
                    refusals.append("{} is {}.{}".format(python, *found["version"]))
                elif found["lacking"]:
                    refusals.append(f"{python} cannot import {', '.join(found['lacking'])}")
                else:
                    return found, _roots_own(b"".join(api.get_archive(done.container, PACKAGE)[0]))
        except APIError as error:
            if "executable file not found" not in str(error):
                raise
    why = "; ".join(refusals) or "it has neither `python` nor `python3`"
    raise LabError(f"{name} needs Python 3.10 or later on the PATH that its ENV sets, and {why}")


def _system(details: dict[str, Any], found: dict[str, Any]) -> System:
    variables = dict(entry.partition("=")[::2] for entry in (details.get("Config") or {}).get("Env") or [])
    if found["user_base"]:
        # The nodes' home folder is at the caller's path, and what `pip install --user` left is not.
        variables["PYTHONUSERBASE"] = found["user_base"]
    return System(
        python=found["executable"],
        import_path=tuple(found["path"]),
        libraries=tuple(dict.fromkeys(f"{prefix}/{lib}" for prefix in found["prefixes"] for lib in ("lib", "bin"))),
        variables=tuple(variables.items()),
        image=details["Id"],
        user=tuple(found["user"]),
        faketime=next(iter(found["faketime"]), None),
    )


def _sources() -> bytes:
    """Folders are open to all, so that an image's user who is not root can compile in them."""
    files = [path.relative_to(PACKAGE_FOLDER) for path in sorted(PACKAGE_FOLDER.rglob("*.py"))]
    places = {Path(PACKAGE.lstrip("/"), file): PACKAGE_FOLDER / file for file in files if file.parts[0] != "bundled"}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in sorted({parent for place in places for parent in place.parents if parent.name}):
            entry = tarfile.TarInfo(str(folder))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777
            tar.addfile(entry)
        for place, source in places.items():
            entry, content = tarfile.TarInfo(str(place)), source.read_bytes()
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def _roots_own(kit: bytes) -> bytes:
    """The contents of the archive's one folder, for root alone to write."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(kit)) as given, tarfile.open(fileobj=archive, mode="w") as tar:
        for entry in given:
            entry.name = entry.name.partition("/")[2] or "."
            entry.pax_headers, entry.uid, entry.gid = {}, 0, 0
            entry.mode = 0o755 if entry.isdir() else 0o644
            tar.addfile(entry, given.extractfile(entry))
    return archive.getvalue()

"""A user's image as a system for nodes. The lab's own files are copied in."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import APIError

from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE
from distlab.runtimes import kit
from distlab.runtimes.base import System
from distlab.runtimes.docker.one_off_container import one_off_container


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
    file = kit.cache_file(api.caller, details["Id"].rpartition(":")[2])
    version = hashlib.sha256(sources).hexdigest().encode()
    with contextlib.suppress(OSError, ValueError, zlib.error):
        made_by, described, packed = file.read_bytes().split(b"\n", 2)
        if made_by == version:
            return Image(_system(details, json.loads(described)), zlib.decompress(packed))
    found, compiled = _look_inside(api, name, details["Id"], sources)
    kit.keep(file, b"\n".join([version, json.dumps(found).encode(), zlib.compress(compiled, 1)]))
    return Image(_system(details, found), compiled)


def _look_inside(api: Any, name: str, image: str, sources: bytes) -> tuple[dict[str, Any], bytes]:
    refusals = []
    for python in kit.PYTHONS:
        try:
            with one_off_container(api, image, [python, *kit.DESCRIBING], sources) as done:
                found = kit.read_description(python, done.output)
                return found, _roots_own(b"".join(api.get_archive(done.container, PACKAGE)[0]))
        except kit.UnfitPython as error:
            refusals.append(str(error))
        except APIError as error:
            if "executable file not found" not in str(error):
                raise
    raise kit.no_python(name, refusals)


def _system(details: dict[str, Any], found: dict[str, Any]) -> System:
    variables = dict(entry.partition("=")[::2] for entry in (details.get("Config") or {}).get("Env") or [])
    return kit.image_system(details["Id"], variables, found)


def _sources() -> bytes:
    """Folders are open to all, so that an image's user who is not root can compile in them."""
    places = {Path(path.lstrip("/")): content for path, content in kit.source_files().items()}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in sorted({parent for place in places for parent in place.parents if parent.name}):
            entry = tarfile.TarInfo(str(folder))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777
            tar.addfile(entry)
        for place, content in places.items():
            entry = tarfile.TarInfo(str(place))
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def _roots_own(compiled: bytes) -> bytes:
    """The contents of the archive's one folder, for root alone to write."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(compiled)) as given, tarfile.open(fileobj=archive, mode="w") as tar:
        for entry in given:
            entry.name = entry.name.partition("/")[2] or "."
            entry.pax_headers, entry.uid, entry.gid = {}, 0, 0
            entry.mode = 0o755 if entry.isdir() else 0o644
            tar.addfile(entry, given.extractfile(entry))
    return archive.getvalue()

"""The almost empty image over which the caller's system is mounted."""

from __future__ import annotations

import hashlib
import io
import tarfile
from typing import Any

from docker.errors import NotFound

_REPOSITORY = "distlab-empty"


def ensure_base_image(api: Any, links: tuple[tuple[str, str], ...]) -> str:
    """Holds only links such as /bin to usr/bin. It is a few kilobytes, and is kept for the next run."""
    tag = hashlib.sha256(repr(links).encode()).hexdigest()[:12]
    try:
        api.inspect_image(f"{_REPOSITORY}:{tag}")
    except NotFound:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, target in links:
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.type, entry.linkname = tarfile.SYMTYPE, target
                tar.addfile(entry)
        api.import_image_from_data(archive.getvalue(), repository=_REPOSITORY, tag=tag)
    return f"{_REPOSITORY}:{tag}"

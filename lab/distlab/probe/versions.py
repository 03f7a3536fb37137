"""Says so when a process uses a release of torch or Ray that the lab does not know."""

from __future__ import annotations

from functools import partial

from distlab.probe import channel
from distlab.probe.patching import when_imported
from distlab.protocol.events import UnknownVersion
from distlab.protocol.versions import KNOWN, is_known, is_too_old


def install() -> None:
    for library in KNOWN:
        when_imported(library, partial(_look_at, library))


def _look_at(library: str, module: object) -> None:
    version = str(getattr(module, "__version__", ""))
    # A module of the job's own may bear the name.
    if version and not is_known(library, version):
        known = " to ".join(KNOWN[library])
        channel.emit(
            UnknownVersion(library=library, version=version, known=known, is_older=is_too_old(library, version))
        )

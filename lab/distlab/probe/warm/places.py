"""Tells installed libraries from a job's own code, which must be read afresh in each run."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Collection, Iterable
from importlib.machinery import ModuleSpec

from distlab.protocol.node_paths import LIBRARY

_STANDARD_LIBRARY = sysconfig.get_path("stdlib").rpartition("/")[0] + "/python3"


def is_installed(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/" or path.startswith(_STANDARD_LIBRARY)


def is_library(spec: ModuleSpec | None) -> bool:
    """An editable install is none: its files lie elsewhere."""
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or ())
    return all(map(is_installed, places))


_OF_THE_INTERPRETER = frozenset(each for each in sys.path if is_installed(each)) | {LIBRARY}


def own_folders(import_path: Iterable[object]) -> list[str]:
    """Those of the job's, among which may be the libraries of another environment."""
    return [each for each in import_path if isinstance(each, str) and each not in _OF_THE_INTERPRETER]


def modules_in(folder: str, loaded: Collection[str], missed: Collection[str] = ()) -> list[str]:
    """The entries of a folder that Python would import in place of a loaded module, or of one that it did not find."""
    try:
        entries = os.listdir(folder or ".")
    except OSError:
        return []
    found = []
    for entry in entries:
        name = entry.partition(".")[0]
        if name in loaded or name in missed:
            path = os.path.join(folder, entry)
            # A folder with no `__init__.py` is imported only where nothing else has its name.
            is_package = name == entry and os.path.exists(f"{path}/." if name in missed else f"{path}/__init__.py")
            if is_package or entry.endswith((".so", ".pyc")) or entry == f"{name}.py":
                found.append(entry)
    return found

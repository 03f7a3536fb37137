"""Keeps the file's name on the functions that submitit sends to its tasks, so that a finding can name their lines."""

from __future__ import annotations

import sys

from distlab.probe.patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

# Recent releases of cloudpickle put this in the name's place.
_PLACEHOLDER = "<dynamic-code>"


def install() -> None:
    when_imported("submitit", _keep_file_names)


def _keep_file_names(_: object) -> None:
    reducers, kind = sys.modules["cloudpickle"].CloudPickler._dispatch_table, type(install.__code__)
    original = reducers[kind]

    def reduce(code: CodeType) -> tuple[Any, tuple[Any, ...]]:
        constructor, parts = original(code)
        return constructor, tuple(code.co_filename if isinstance(x, str) and x == _PLACEHOLDER else x for x in parts)

    reducers[kind] = reduce

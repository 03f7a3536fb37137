"""Reports what a job looks for and the lab may have kept from it: the caller's variables, programs and modules."""

from __future__ import annotations

import atexit
import os
import sys

from distlab.probe import channel, exceptions
from distlab.probe.patching import after_call, guarded, when_imported
from distlab.protocol.events import LookedIn, Missed
from distlab.protocol.node_paths import WITHHELD_NAMES
from distlab.protocol.ssh import LEFT_BEHIND
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

_MOST_REPORTS = 200
_withheld: set[bytes] = set()
_told: set[object] = set()


class _Variables(dict[bytes, bytes]):
    """What `os.environ` keeps its values in. Only a miss runs any code of the lab's."""

    def __missing__(self, name: bytes) -> bytes:
        if name in _withheld and not _is_compiling():
            try:
                _report("variable", os.fsdecode(name))
            except OSError:
                raise KeyError(name) from None
        raise KeyError(name)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def install() -> None:
    exceptions.after_report.append(guarded(_report_search_path))
    atexit.register(guarded(_report_added_folders), set(map(str, sys.path)))
    when_imported("shutil", lambda shutil: after_call(shutil, "which", _after_which))
    _withheld.update(os.fsencode(os.environ.get(LEFT_BEHIND, "")).split())
    try:
        with open(WITHHELD_NAMES, "rb") as file:
            _withheld.update(file.read().split())
    except FileNotFoundError:
        return
    os.environ._data = os.environb._data = _Variables(os.environ._data)  # type: ignore[attr-defined]


def _is_compiling() -> bool:
    """torch.compile follows a look-up into this module, and could not follow the report."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()


def _after_which(found: object, cmd: Any = None, *_: object, **__: object) -> None:
    if found is None and isinstance(cmd, str):
        _report("program", cmd)


def _report(what: Literal["variable", "program"], name: str) -> None:
    if len(_told) < _MOST_REPORTS:
        stack = channel.current_stack()
        if (place := (name, *(tuple(frame) for frame in stack[-4:]))) not in _told:
            _told.add(place)
            channel.emit(Missed(what=what, name=name, stack=trim_stack(stack)))


def _report_added_folders(at_start: set[str]) -> None:
    """For a job that catches its ImportError and exits. The first addition is Python's own, the script's folder."""
    if len({each for each in map(str, sys.path) if "-packages" not in each} - at_start) > 1:
        _report_search_path()


def _report_search_path() -> None:
    folders = [os.path.abspath(each) for each in (".", *sys.path) if isinstance(each, str)]
    if tuple(folders) not in _told:
        _told.add(tuple(folders))
        channel.emit(LookedIn(cwd=folders[0], import_path=folders[1:]))

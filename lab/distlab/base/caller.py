"""The variables and the folder of whoever asked for a run.

They are read once, where the lab is entered, and handed down. So a run does not change under a caller that sets a
variable or changes folder meanwhile, and one process can serve several callers.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distlab.base.errors import ScenarioError


@dataclass(frozen=True)
class Caller:
    variables: Mapping[str, str] = field(repr=False)
    folder: Path

    @classmethod
    def now(cls) -> Caller:
        try:
            return cls(dict(os.environ), Path.cwd())
        except FileNotFoundError:
            raise ScenarioError("the current folder no longer exists; change to one that does") from None

    @property
    def home(self) -> str:
        return os.path.normpath(self.variables.get("HOME") or os.path.expanduser("~"))

    @property
    def home_in_nodes(self) -> str:
        return self.home if self.home.startswith("/") and self.home not in ("/", "/tmp") else "/home/user"

    def amount(self, name: str, unit: str = "") -> float | None:
        """The number that a variable holds, if it is set. Raises ScenarioError unless that is above 0."""
        if not (text := self.variables.get(name, "").strip()):
            return None
        with contextlib.suppress(ValueError):
            if 0 < float(text) < math.inf:
                return float(text)
        raise ScenarioError(f"{name} must be a number {unit and f'of {unit} '}above 0, not {text!r}")

    def path(self, typed: str | os.PathLike[str]) -> Path:
        """What a path means to the caller."""
        return self.folder / expand_home(os.fspath(typed), self.home)

    def shorten(self, path: Path) -> Path:
        """Relative to the caller's folder, if it is in there."""
        return path.relative_to(self.folder) if path.is_relative_to(self.folder) else path

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.variables.get("PATH", os.defpath))


def expand_home(path: str, home: str) -> str:
    """`~name` is looked up among the system's users."""
    return home + path[1:] if path == "~" or path.startswith("~/") else os.path.expanduser(path)

"""The files that a launcher's options name."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from distlab.base.caller import expand_home
from distlab.launchers.commands.host_files import Slots, read_host_file


@dataclass(frozen=True)
class NamedFiles:
    project: Path
    home: str
    needs_hosts: bool = False
    """Otherwise a host file may be on the job's own cluster only."""

    def path(self, name: str) -> Path:
        return self.project / expand_home(name, self.home)

    def hosts(self, name: str | None) -> Slots:
        is_wanted = name and "$" not in name and (self.needs_hosts or os.path.exists(self.path(name)))
        return read_host_file(self.path(name), name) if name and is_wanted else {}

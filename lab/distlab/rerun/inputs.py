"""Which of the caller's files can change a scenario's verdict."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.paths import absolute, compile_pattern, is_within
from distlab.cluster.caller_system import caller_system
from distlab.history.folder import RunFolder
from distlab.runtimes.base import PACKAGE_FOLDER, is_environment
from distlab.scenario.matrix import cells
from distlab.scenario.model.scenario import Scenario

_TOOLS_FOLDERS = {".distlab", "__pycache__", ".git", ".hg", ".jj", ".svn", ".idea", ".vscode", ".ipynb_checkpoints"}
_TOOLS_FOLDERS |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}
# Backups, locks and swap files of vim, Emacs, Kate and JetBrains, and what macOS and NFS leave about.
_EDITORS_FILE = re.compile(
    r".*~|\.#.*|#.*#|\..*\.(sw[a-p]|swx|kate-swp)|4913|.*___jb_(tmp|old)___|\.DS_Store|\.nfs[0-9a-f]+", re.DOTALL
)


@dataclass(frozen=True)
class Inputs:
    folders: tuple[str, ...]
    files: tuple[str, ...]
    """Those that lie in none of the folders."""
    left_out: tuple[re.Pattern[str], ...]

    def holds(self, path: str) -> bool:
        """For a path in one of the folders."""
        top = max((each for each in self.folders if is_within(path, each)), key=len, default=os.path.dirname(path))
        parts = path[len(top) :].split("/")
        if _TOOLS_FOLDERS.intersection(parts) or _EDITORS_FILE.fullmatch(parts[-1]):
            return False
        if any(pattern.match(path) for pattern in self.left_out):
            return False
        below_top = [top + "/".join(parts[:depth]) for depth in range(2, len(parts) + 1)]
        return not any(is_environment(each) or _is_run_folder(each) for each in below_top)


def _is_run_folder(path: str) -> bool:
    return os.path.isfile(f"{path}/scenario.yaml") and RunFolder(Path(path)).is_labs_own


def inputs_of(scenario: Scenario, file: Path | None, caller: Caller, outputs: Iterable[Path]) -> Inputs:
    """`file` is the scenario's own, and `outputs` are what the command itself writes."""
    home, every = caller.home_in_nodes, [cell.scenario for cell in cells(scenario)]
    named = [*([str(file)] if file else []), *(path for each in every for path in _named_by(each, caller))]
    paths = sorted({os.path.realpath(path) for path in named})
    folders = [path for path in paths if os.path.isdir(path)]
    outermost = [path for path in paths if not any(path != each and is_within(path, each) for each in folders)]
    # What one cell hides, another may need.
    hidden = set.intersection(*({compile_pattern(p, s.project, home) for p in s.cluster.hide} for s in every))
    hidden = {pattern for pattern in hidden if not (file and pattern.match(os.path.realpath(file)))}
    written = {re.compile(rf"{re.escape(os.path.realpath(path))}(/|\Z)") for path in outputs}
    private = {re.compile(rf"{re.escape(home)}/\.") for each in every if is_within(home, each.project)}
    return Inputs(
        tuple(path for path in outermost if path in folders),
        tuple(path for path in outermost if path not in folders),
        tuple(sorted(hidden | written | private, key=lambda each: each.pattern)),
    )


def _named_by(scenario: Scenario, caller: Caller) -> Iterator[str]:
    project, cluster = scenario.project, scenario.cluster
    typed = [*cluster.mounts, *(cluster.pods.files if cluster.pods else []), *filter(None, [cluster.build])]
    yield project
    yield from (absolute(each, project, caller.home_in_nodes) for each in typed)
    if not (cluster.image or cluster.build):
        with contextlib.suppress(LabError):
            system = caller_system(project, caller)
            installed = [*system.libraries, str(PACKAGE_FOLDER.parent)]
            # Editable installs and PYTHONPATH.
            for path in system.import_path:
                if not path.endswith("-packages") and not any(is_within(path, each) for each in installed):
                    yield path


def files_of_our_output() -> Iterator[Path]:
    """Where standard output and error end up, also through `tee`. A change there must not start another run."""
    streams = [os.fstat(fd) for fd in (1, 2)]
    pipes = [each for each in streams if stat.S_ISFIFO(each.st_mode)]
    links = [Path(f"/proc/self/fd/{fd}") for fd in (1, 2)]
    for stdin in Path("/proc").glob("[0-9]*/fd/0") if pipes else ():
        with contextlib.suppress(OSError):
            if any(os.path.samestat(stdin.stat(), pipe) for pipe in pipes):
                links += stdin.parent.iterdir()
    for link in links:
        with contextlib.suppress(OSError):
            if link.is_file() and link.lstat().st_mode & stat.S_IWUSR:
                yield link.readlink()

"""Decides whether a fork of this interpreter would behave like a cold start of a command."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys
from collections.abc import Iterator

from distlab.probe.warm import places, spying
from distlab.probe.warm.program import parse_command

# The loader, the interpreter and torch's native libraries read these as they start, unseen by Python.
_NATIVE_PREFIXES = (
    "LD_",
    "PYTHON",
    "MALLOC_",
    "GLIBC_",
    "LC_",
    "LANG",
    "FAKETIME",
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "TORCH_CPP_",
    "GLOG_",
    "PYTORCH_",
)
# `reset` applies these again, or the libraries read them again when it matters.
_APPLIED_AFRESH = {
    "DISTLAB_PROBE",
    "OMP_NUM_THREADS",
    "PYTHONBREAKPOINT",
    "PYTHONPATH",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
    "TORCH_DISTRIBUTED_DEBUG",
    "TMPDIR",
    "TEMP",
    "TMP",
    "PATH",
}
_APPLIED_AFRESH |= {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
# libfaketime sets this itself as it is loaded.
_APPLIED_AFRESH |= {"FAKETIME_SHARED"}
_NEVER_SHADOWED = {*sys.builtin_module_names, "os", "site", "abc", "io", "stat", "encodings", "__main__", "distlab"}


class ForkGuard:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._read_at_import: set[str] = set()
        self._missed: set[str] = set()
        self._seen_folders = {each for each in sys.path if os.access(each, os.R_OK) and glob.glob("*", root_dir=each)}

    @contextlib.contextmanager
    def watching_imports(self) -> Iterator[None]:
        """Learns which variables the libraries' imports read, and which modules they look for in vain."""
        with spying.on_variables(self._read_at_import.add), spying.on_misses(self._missed.add):
            yield

    def why_not(self, argv: list[str], environment: dict[str, str], cwd: str) -> str | None:
        python = shutil.which(argv[0], path=environment.get("PATH"))
        is_ours = python and os.path.dirname(python) == os.path.dirname(sys.executable)
        if not (python and is_ours and os.path.realpath(python) == os.path.realpath(sys.executable)):
            return f"{argv[0]} is not the cluster's Python"
        command = parse_command(argv)
        if command is None:
            return f"Python's option {argv[1] if argv[1:] else '(none)'} needs an interpreter of its own"
        for name in sorted((environment.keys() | self._environment.keys()) - _APPLIED_AFRESH):
            matters = name in self._read_at_import or name.startswith(_NATIVE_PREFIXES)
            # What the imports set themselves comes back through a warm torchrun, and is no change of the job's.
            if matters and environment.get(name) not in (self._environment.get(name), os.environ.get(name)):
                return f"{name} is read at start-up or on import, and the job changes it"
        if command.kind == "script" and not os.path.isfile(os.path.join(cwd, command.target)):
            return f"{command.target} is not a script file"
        return self._why_not_that_path(environment, cwd) or self._shadowed_module(command.folder(cwd))

    def import_path(self, environment: dict[str, str], cwd: str) -> list[str]:
        """`sys.path` as a new interpreter would have it, before the script's folder."""
        ours = _python_path(self._environment, "/")
        return list(dict.fromkeys([*_python_path(environment, cwd), *(each for each in sys.path if each not in ours)]))

    def _why_not_that_path(self, environment: dict[str, str], cwd: str) -> str | None:
        """The job may add folders to PYTHONPATH, if no import would have ended otherwise with them."""
        ours, theirs = _python_path(self._environment, "/"), _python_path(environment, cwd)
        added = [each for each in theirs if each not in ours]
        if [each for each in theirs if each in ours] != ours or theirs[:1] != ours[:1]:
            return "PYTHONPATH is read at start-up, and the job takes a folder from it"
        if odd := [each for each in added if os.path.isfile(each) or places.is_installed(each)]:
            return f"PYTHONPATH is read at start-up, and the job adds the libraries of {odd[0]}"
        # A shared interpreter does not see the project, so a folder may be full here that was empty for it.
        unseen = [each for each in places.own_folders(theirs) if each not in self._seen_folders]
        missed = {*self._missed, "sitecustomize", "usercustomize"}
        return next(filter(None, (self._shadowed_module(folder, missed) for folder in unseen)), None)

    def _shadowed_module(self, folder: str, missed: set[str] | None = None) -> str | None:
        for entry in places.modules_in(folder, sys.modules, missed or ()):
            if entry.partition(".")[0] not in _NEVER_SHADOWED:
                return f"the job's own {entry} has the name of a module that is imported ahead"
        return None


def _python_path(environment: dict[str, str], cwd: str) -> list[str]:
    entries = environment["PYTHONPATH"].split(":") if environment.get("PYTHONPATH") else []
    return list(dict.fromkeys(os.path.normpath(os.path.join(cwd, each)) for each in entries))

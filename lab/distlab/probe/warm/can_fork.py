"""Decides whether a fork of this interpreter would behave like a cold start of a command."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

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
# `fresh` applies these again, or the libraries read them again when it matters.
_APPLIED_AFRESH = {
    "DISTLAB_PROBE",
    "OMP_NUM_THREADS",
    "PYTHONBREAKPOINT",
    "TORCH_DISTRIBUTED_DEBUG",
    "TMPDIR",
    "TEMP",
    "TMP",
    "PATH",
}
_APPLIED_AFRESH |= {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


class ForkGuard:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._read_at_import: set[str] = set()
        self._loaded_at_start = set(sys.builtin_module_names) | {
            "os",
            "site",
            "abc",
            "io",
            "stat",
            "encodings",
        }

    @contextlib.contextmanager
    def watching_imports(self) -> Iterator[None]:
        """Learns which variables the libraries read while they are imported."""
        kind: Any = type(os.environ)
        look_up = kind.__getitem__

        def noting_look_up(environ: Any, name: str) -> Any:
            # A copy of the whole environment says nothing about what is used.
            if sys._getframe(1).f_code.co_name != "__iter__":
                self._read_at_import.add(name)
            return look_up(environ, name)

        kind.__getitem__ = noting_look_up
        try:
            yield
        finally:
            kind.__getitem__ = look_up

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
        script = os.path.join(cwd, command.target)
        if command.kind == "script" and not os.path.isfile(script):
            return f"{command.target} is not a script file"
        folder = os.path.dirname(os.path.realpath(script)) if command.kind == "script" else cwd
        return self._shadowed_module(folder)

    def _shadowed_module(self, folder: str) -> str | None:
        for entry in os.listdir(folder):
            name = entry.removesuffix(".py")
            if name in sys.modules and name not in self._loaded_at_start and name != "__main__":
                is_module = name != entry or os.path.exists(f"{folder}/{entry}/__init__.py")
                if is_module and name != "distlab":
                    return f"the job's own {entry} has the name of a module that is imported ahead"
        return None

"""The caller's system and Python environment, as a node sees them."""

from __future__ import annotations

import ast
import glob
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.base.paths import is_within
from distlab.runtimes.base import System

_SYSTEM = ("/usr", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only what programs need in order to run: /etc also holds passwords and keys.
_SETTINGS = "alternatives ld.so.cache ssl/certs ssl/openssl.cnf pki/ca-trust pki/tls/certs fonts java* python3* perl"
_SMALL_SETTINGS = ("os-release", "protocols", "services", "localtime", "mime.types")
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def callers_python(caller: Caller) -> str:
    """The lab's own Python, unless the lab lives apart as a pipx or uv tool."""
    is_a_tool = any(Path(sys.prefix, mark).exists() for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    on_path = (caller.which("python") or caller.which("python3")) if is_a_tool else None
    return caller.variables.get("DISTLAB_PYTHON") or on_path or sys.executable


_descriptions: dict[tuple[str, str], tuple[dict[str, Any], list[int]]] = {}


def _describe(python: str, caller: Caller) -> dict[str, Any]:
    description, changed_at = _descriptions.get(key := (python, _python_path(caller)), ({}, []))
    if not description or changed_at != _packages_changed_at(description):
        argv = [python, str(Path(__file__).with_name("describe_python.py"))]
        try:
            done = subprocess.run(
                argv, capture_output=True, check=True, stdin=subprocess.DEVNULL, env=caller.variables, cwd=caller.folder
            )
            description = ast.literal_eval(done.stdout.splitlines()[-1].decode())
        except (OSError, subprocess.CalledProcessError, ValueError, SyntaxError, IndexError) as error:
            raise LabError(f"the Python at {python} does not run: {error}") from None
        _descriptions[key] = description, _packages_changed_at(description)
    return description


def _packages_changed_at(description: dict[str, Any]) -> list[int]:
    """An editable install adds a folder to the path, which a lab that has been up for long must give its nodes."""
    folders = [path for path in description["path"] if path.endswith("-packages") and os.path.isdir(path)]
    return [os.stat(path).st_mtime_ns for path in folders]


def _python_path(caller: Caller) -> str:
    given = caller.variables.get("PYTHONPATH")
    return ":".join(os.path.normpath(caller.folder / each) for each in given.split(":")) if given else ""


def _link_chain(path: str) -> list[str]:
    """The installations that a Python's links lead through, each under the name by which it is reached."""
    prefixes = []
    while os.path.islink(path):
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        folder = os.path.dirname(path)
        is_installation = os.path.basename(folder) == "bin" and glob.glob(
            f"{glob.escape(folder)}/../lib/python3*/os.py"
        )
        prefixes.append(os.path.dirname(folder) if is_installation else path)
    return prefixes


def _parts(prefix: str, project: str, home: str) -> list[str]:
    """Of an environment that was made in the project or the home folder itself, only these are read-only."""
    if os.path.realpath(prefix) != project and not is_within(home, prefix):
        return [prefix]
    is_virtual = os.path.isfile(f"{prefix}/pyvenv.cfg")
    names = ("pyvenv.cfg", "bin", "lib/python3*", "lib64/python3*") if is_virtual else ("bin", "lib", "lib64")
    return [path for name in names for path in glob.glob(f"{glob.escape(prefix)}/{name}")]


def _libraries(prefix: str, project: str) -> list[str]:
    if os.path.realpath(prefix) == project:
        return glob.glob(f"{glob.escape(prefix)}/lib*/python3*")
    return [f"{prefix}/lib", f"{prefix}/bin"]


def _shortest_first(path: str) -> tuple[int, str]:
    """The same order in every lab, or one would not know the warm interpreters of another for its own."""
    return len(path), path


def caller_system(project: str, caller: Caller, mounts: Iterable[str] = ()) -> System:
    if sys.platform != "linux":
        raise LabError("nodes can use the caller's own system only on Linux; give them an `image`")
    home = caller.home_in_nodes
    python = _describe(callers_python(caller), caller)
    executable, prefixes = python["executable"], [*python["prefixes"], *_link_chain(python["executable"])]
    prefixes = [part for prefix in prefixes for part in _parts(prefix, project, home)]
    user_scripts = [f"{python['user_base']}/bin"] if python["user_base"] else []
    library_path = [each for each in caller.variables.get("LD_LIBRARY_PATH", "").split(":") if each.startswith("/")]
    # An editable install inside the project is the job's own code, and stays writable.
    imported = [path for path in python["path"] if not is_within(os.path.realpath(path), project)]
    settings = [path for name in (*_SETTINGS.split(), *_SMALL_SETTINGS) for path in glob.glob(f"/etc/{name}")]
    links = [(path, os.readlink(path)) for path in _SYSTEM if os.path.islink(path)]
    folders: list[str] = []
    for path in sorted({*_SYSTEM, *settings, *prefixes, *imported, *user_scripts, *library_path}, key=_shortest_first):
        is_covered = any(is_within(path, other) for other in [*folders, *dict(links)])
        # Binding any of these would show the nodes the caller's own files, or cover their private ones.
        is_private = path == project or any(is_within(own, path) for own in (home, "/tmp"))
        if os.path.exists(path) and not is_covered and not is_private:
            folders.append(path)
    seen = [*folders, project, *mounts]
    visible = [each for each in caller.variables.get("PATH", "").split(":") if any(is_within(each, f) for f in seen)]
    variables = {name: caller.variables[name] for name in _INHERITED if name in caller.variables}
    variables["PATH"] = ":".join(dict.fromkeys([os.path.dirname(executable), *visible, *_SYSTEM_PATH]))
    if python_path := _python_path(caller):
        variables["PYTHONPATH"] = python_path
    return System(
        python=executable,
        read_only=tuple((os.path.realpath(path), path) for path in folders),
        links=tuple(links),
        import_path=tuple(path for path in python["path"] if os.path.isdir(path)),
        libraries=tuple(dict.fromkeys(path for prefix in python["prefixes"] for path in _libraries(prefix, project))),
        variables=tuple(variables.items()),
    )

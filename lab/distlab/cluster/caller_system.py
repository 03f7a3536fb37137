"""The caller's system and Python environment, as a node sees them."""

from __future__ import annotations

import glob
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from distlab.base.errors import LabError
from distlab.base.paths import is_within
from distlab.runtimes.base import System

_SYSTEM = ("/usr", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only what programs need in order to run: /etc also holds passwords and keys.
_SETTINGS = "alternatives ld.so.cache ssl/certs ssl/openssl.cnf pki/ca-trust pki/tls/certs fonts java* python3* perl"
_SMALL_SETTINGS = ("os-release", "protocols", "services", "localtime", "mime.types")
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def callers_python() -> str:
    """The lab's own Python, unless the lab lives apart as a pipx or uv tool."""
    is_a_tool = any(Path(sys.prefix, mark).exists() for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    on_path = (shutil.which("python") or shutil.which("python3")) if is_a_tool else None
    return os.environ.get("DISTLAB_PYTHON") or on_path or sys.executable


@cache
def _describe(python: str, python_path: str) -> dict[str, Any]:
    script = Path(__file__).with_name("describe_python.py")
    try:
        done = subprocess.run([python, script], capture_output=True, check=True, stdin=subprocess.DEVNULL)
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        raise LabError(f"the Python at {python} does not run: {error}") from None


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


def caller_system(project: str, home: str) -> System:
    if sys.platform != "linux":
        raise LabError("nodes can use the caller's own system only on Linux; give them an `image`")
    python_path = os.environ.get("PYTHONPATH", "")
    python = _describe(callers_python(), python_path)
    executable, prefixes = python["executable"], [*python["prefixes"], *_link_chain(python["executable"])]
    user_scripts = [f"{python['user_base']}/bin"] if python["user_base"] else []
    library_path = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each.startswith("/")]
    # An editable install inside the project is the job's own code, and stays writable.
    imported = [path for path in python["path"] if not is_within(os.path.realpath(path), project)]
    settings = [path for name in (*_SETTINGS.split(), *_SMALL_SETTINGS) for path in glob.glob(f"/etc/{name}")]
    links = [(path, os.readlink(path)) for path in _SYSTEM if os.path.islink(path)]
    folders: list[str] = []
    for path in sorted({*_SYSTEM, *settings, *prefixes, *imported, *user_scripts, *library_path}, key=len):
        is_covered = any(is_within(path, other) for other in [*folders, *dict(links)])
        # Binding any of these would show the nodes the caller's own files, or cover their private ones.
        is_private = path == project or any(is_within(own, path) for own in (home, "/tmp"))
        if os.path.exists(path) and not is_covered and not is_private:
            folders.append(path)
    visible = [each for each in os.environ.get("PATH", "").split(":") if any(is_within(each, f) for f in folders)]
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    variables["PATH"] = ":".join(dict.fromkeys([os.path.dirname(executable), *visible, *_SYSTEM_PATH]))
    if python_path:
        variables["PYTHONPATH"] = ":".join(os.path.abspath(each) for each in python_path.split(":"))
    return System(
        python=executable,
        read_only=tuple((os.path.realpath(path), path) for path in folders),
        links=tuple(links),
        import_path=tuple(path for path in python["path"] if os.path.isdir(path)),
        libraries=tuple(dict.fromkeys(f"{prefix}/{lib}" for prefix in python["prefixes"] for lib in ("lib", "bin"))),
        variables=tuple(variables.items()),
    )

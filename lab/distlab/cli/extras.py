"""Which of distlab's extras are installed in the Python that nodes run."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.cluster.caller_system import callers_python

_FOR_DEVELOPERS = ("test", "dev", "docs", "all")
_OLDEST_MINOR = 10
_LOOK_UP = """
import json, platform, sys
from importlib import metadata
found = {name: each.version for name in sys.argv[1:] for each in list(metadata.distributions(name=name))[:1]}
print(json.dumps([platform.python_version(), found]))
"""


def extras() -> tuple[str, list[tuple[bool, str, str]]]:
    """That Python in words, and for each extra whether it is usable, its name, and its versions or the cure."""
    names = [name for name in metadata.metadata("distlab").get_all("Provides-Extra", []) if name not in _FOR_DEVELOPERS]
    packages = {each.name for name in names for each in _needs(name, _OLDEST_MINOR)}
    python = callers_python(Caller.now())
    try:
        done = subprocess.run([python, "-c", _LOOK_UP, *packages], capture_output=True, check=True)
        version, installed = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        raise LabError(f"the Python at {python} does not run; see DISTLAB_PYTHON") from None
    minor = int(version.split(".")[1])
    return f"Python {version} at {python}", [describe(name, minor, installed) for name in names]


def describe(extra: str, minor: int, installed: dict[str, str]) -> tuple[bool, str, str]:
    needs = {each.name: each for each in _needs(extra, minor)}
    for name in sorted({each.name for each in _needs(extra, _OLDEST_MINOR)} - needs.keys()):
        last = max(m for m in range(_OLDEST_MINOR, minor) if name in {each.name for each in _needs(extra, m)})
        return False, extra, f"{name} stops at Python 3.{last}, and this is 3.{minor}"
    lacking = [
        f"{name}{each.specifier}"
        for name, each in needs.items()
        if name not in installed or not each.specifier.contains(installed[name], prereleases=True)
    ]
    if lacking:
        return False, extra, f"needs {', '.join(lacking)}: pip install 'distlab[{extra}]'"
    return True, extra, ", ".join(f"{name} {installed[name]}" for name in needs)


def _needs(extra: str, minor: int) -> Iterator[Requirement]:
    """What an extra adds on Python 3.MINOR, with the extras that it includes."""
    python = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"}
    for each in map(Requirement, metadata.requires("distlab") or []):
        if each.marker and each.marker.evaluate({**python, "extra": extra}):
            if each.name == "distlab":
                yield from (need for included in sorted(each.extras) for need in _needs(included, minor))
            elif not each.marker.evaluate({**python, "extra": ""}):
                yield each

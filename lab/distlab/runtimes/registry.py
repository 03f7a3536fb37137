"""The runtimes by name. Each is imported only when it is tried."""

from __future__ import annotations

import importlib

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.runtimes.base import Runtime

RUNTIMES = {
    "docker": "distlab.runtimes.docker.runtime:DockerRuntime",
    "namespaces": "distlab.runtimes.namespaces.runtime:NamespacesRuntime",
}


def make_runtime(name: str, caller: Caller) -> Runtime:
    module, _, kind = RUNTIMES[name].partition(":")
    runtime: Runtime = getattr(importlib.import_module(module), kind)(caller)
    return runtime


def candidates(choice: str | None, caller: Caller, is_warm: bool = False, has_image: bool = False) -> list[str]:
    """The runtimes to try, in order."""
    name = choice or caller.variables.get("DISTLAB_RUNTIME") or "auto"
    if name == "auto":
        return ["docker"] if has_image else list(reversed(RUNTIMES) if is_warm else RUNTIMES)
    if name not in RUNTIMES:
        where = "" if choice else " in DISTLAB_RUNTIME"
        raise ScenarioError(f"unknown runtime {name!r}{where}; choose auto, {' or '.join(RUNTIMES)}")
    return [name]

"""The runtimes by name. Each is imported only when it is tried."""

from __future__ import annotations

import importlib.util

from distlab.base.caller import Caller
from distlab.base.errors import LabError, ScenarioError
from distlab.runtimes.base import Runtime

RUNTIMES = {
    "docker": "distlab.runtimes.docker.runtime:DockerRuntime",
    "namespaces": "distlab.runtimes.namespaces.runtime:NamespacesRuntime",
    "kubernetes": "distlab.runtimes.kubernetes.runtime:KubernetesRuntime",
}
_ON_THIS_MACHINE = ("docker", "namespaces")
SPREAD = "kubernetes"
"""The one whose nodes go to other machines."""


def make_runtime(name: str, caller: Caller) -> Runtime:
    module, _, kind = RUNTIMES[name].partition(":")
    if name == SPREAD and importlib.util.find_spec("kubernetes") is None:
        raise LabError("it needs the official client: pip install 'distlab[kubernetes]'")
    runtime: Runtime = getattr(importlib.import_module(module), kind)(caller)
    return runtime


def candidates(choice: str | None, caller: Caller, is_warm: bool = False, has_image: bool = False) -> list[str]:
    """The runtimes to try, in order."""
    name = _chosen(choice, caller)
    if name == "auto":
        return ["docker"] if has_image else list(reversed(_ON_THIS_MACHINE) if is_warm else _ON_THIS_MACHINE)
    if name not in RUNTIMES:
        where = "" if choice else " in DISTLAB_RUNTIME"
        raise ScenarioError(f"unknown runtime {name!r}{where}; choose auto, docker, namespaces or kubernetes")
    return [name]


def require_settings(choice: str | None, caller: Caller) -> None:
    """Raises ScenarioError for a bad name, or a bad setting of that runtime's."""
    if candidates(choice, caller) == [SPREAD]:
        from distlab.runtimes.kubernetes.template import read_template, read_wait_s

        read_template(caller)
        read_wait_s(caller)


def is_spread(choice: str | None, caller: Caller) -> bool:
    """Whether the nodes go to other machines, so that this one's cores and memory are no limit."""
    return _chosen(choice, caller) == SPREAD


def to_look_at(choice: str | None, caller: Caller) -> list[str]:
    """The runtimes for `doctor` and `clean`. Kubernetes is among them only if it is asked for."""
    return candidates(choice or "auto", caller) + [SPREAD] * (not choice and is_spread(None, caller))


def _chosen(choice: str | None, caller: Caller) -> str:
    return choice or caller.variables.get("DISTLAB_RUNTIME") or "auto"

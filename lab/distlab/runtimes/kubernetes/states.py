"""What a pod's status means for a run."""

from __future__ import annotations

from typing import NamedTuple

from distlab.runtimes.kubernetes.objects import CONTAINER
from distlab.runtimes.kubernetes.template import VARIABLE, Json

MEMORY_ADVICE = f"give the pods more in a template, which {VARIABLE} names"
NO_PROGRAM = "executable file"
"""In what each container runtime says of a command that is not there."""
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "SignatureValidationFailed")
_NEVER_HEALS = ("InvalidImageName", "ErrImageNeverPull")
_STARTING = ("ContainerCreating", "PodInitializing")


class Wait(NamedTuple):
    """Why a pod does not run yet."""

    kind: str
    """One of "unscheduled", "starting", "failing" and "hopeless"."""
    words: str


def container_of(pod: Json) -> Json:
    """The status of the lab's container."""
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def address_of(pod: Json) -> str | None:
    return next((each["ip"] for each in pod["status"].get("podIPs", []) if "." in each["ip"]), None)


def is_running(pod: Json) -> bool:
    return "running" in container_of(pod).get("state", {}) and bool(pod["status"].get("podIPs"))


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed") or "deletionTimestamp" in pod["metadata"]


def termination_of(pod: Json) -> Json:
    return dict(container_of(pod).get("state", {}).get("terminated", {}))


def _condition(pod: Json, kind: str, status: str) -> Json:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), {})


def _told(said: Json) -> str:
    return " ".join(": ".join(filter(None, (said.get("reason"), said.get("message")))).split())[:500]


def why_taken(pod: Json) -> str | None:
    """What the cluster has done to a pod, or is doing."""
    status, end = pod.get("status", {}), termination_of(pod)
    if status.get("reason") == "Evicted":
        return f"was evicted ({' '.join(status.get('message', '').split())})"
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        return f"was evicted ({_told(disruption)})"
    if status.get("reason") == "DeadlineExceeded":
        return "passed its deadline; raise `activeDeadlineSeconds` in the pod template"
    if pod["metadata"].get("deletionTimestamp"):
        return "was deleted"
    if end.get("reason") == "OOMKilled":
        return f"ran out of memory; {MEMORY_ADVICE}"
    if status.get("phase") == "Failed" and not end:
        return f"failed ({_told(status) or 'before its container started'})"
    return None


def why_ended(pod: Json) -> str | None:
    if cause := why_taken(pod):
        return cause
    end = termination_of(pod)
    return f"ended with status {end['exitCode']} ({_told(end)})" if end else None


def wait_of(pod: Json) -> Wait:
    if not pod["spec"].get("nodeName"):
        return Wait("unscheduled", f"is pending ({_told(_condition(pod, 'PodScheduled', 'False')) or 'not scheduled'})")
    waiting = container_of(pod).get("state", {}).get("waiting", {})
    reason = waiting.get("reason", _STARTING[0])
    if reason in _STARTING:
        return Wait("starting", f"is starting on {pod['spec']['nodeName']}")
    kind = "hopeless" if reason in _NEVER_HEALS else "failing"
    if reason in (*_PULL_ERRORS, *_NEVER_HEALS):
        return Wait(kind, f"cannot pull its image ({_told(waiting)})")
    return Wait(kind, f"cannot start ({_told(waiting)})")

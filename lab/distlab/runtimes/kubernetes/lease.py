"""The owner of a run's objects: a Job that starts no pod, and whose deadline the lab keeps moving.

If the lab dies, the deadline passes, and the cluster removes the Job and all that it owns.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distlab.base.errors import LabError
from distlab.runtimes.kubernetes.api import PATIENCE_S, Api, Refused
from distlab.runtimes.kubernetes.objects import RUN_LABEL
from distlab.runtimes.kubernetes.template import Json, merged
from distlab.runtimes.scratch import Scratch, is_alive, owner

LEASE_S, RENEW_EVERY_S = 300, 20
_OWNER_LABEL, _SCRATCH_NOTE = "distlab/owner", "distlab/scratch"


def _owner() -> str:
    """A label's value may hold only some characters."""
    return hashlib.sha256(owner().encode()).hexdigest()[:16]


class Lease:
    def __init__(self, api: Api, run: str, scratch: Scratch, on_lost: Callable[[LabError], None]) -> None:
        self._api = api
        self._on_lost = on_lost
        self._scratch = scratch
        self._labels = {RUN_LABEL: run, _OWNER_LABEL: _owner(), "app.kubernetes.io/managed-by": "distlab"}
        self._ended = threading.Event()
        self.name = f"distlab-{run}"

    def take(self, pod: Json) -> None:
        """A Job must describe a pod, which the cluster's policies are to find in order."""
        began = time.monotonic()
        metadata = {"name": self.name, "labels": self._labels, "annotations": {_SCRATCH_NOTE: str(self._scratch.path)}}
        spec = {"parallelism": 0, "completions": 1, "activeDeadlineSeconds": LEASE_S, "ttlSecondsAfterFinished": 0}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}
        self._api.create(
            "jobs", job | {"spec": spec | {"template": {part: pod[part] for part in ("metadata", "spec")}}}
        )
        uid = self._api.call("GET", f"jobs/{self.name}")["metadata"]["uid"]
        self._reference = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": uid}
        threading.Thread(target=self._renew, args=(began,), name="distlab lease", daemon=True).start()

    def owned(self, body: Json, name: str) -> Json:
        return merged(body, {"metadata": {"name": name, "labels": self._labels, "ownerReferences": [self._reference]}})

    def _renew(self, began: float) -> None:
        while not self._ended.wait(RENEW_EVERY_S):
            longer = {"spec": {"activeDeadlineSeconds": int(time.monotonic() - began) + LEASE_S}}
            try:
                self._api.call("PATCH", f"jobs/{self.name}", longer, patience_s=LEASE_S / 2)
            except LabError as error:
                if not self._ended.is_set():
                    self._on_lost(error)
                return

    def end(self, patience_s: float) -> None:
        self._ended.set()
        _delete(self._api, self.name, patience_s)


def _delete(api: Api, name: str, patience_s: float = PATIENCE_S) -> None:
    try:
        # Left to itself, the API keeps what a Job owns.
        api.call("DELETE", f"jobs/{name}", patience_s=patience_s, propagationPolicy="Background")
    except Refused as error:
        if error.status != 404:
            raise


def own_runs(api: Api, patience_s: float = PATIENCE_S) -> dict[str, bool]:
    """The Jobs of this user's runs from this machine, each with whether its lab is alive."""
    jobs = api.call("GET", "jobs", patience_s=patience_s, labelSelector=f"{_OWNER_LABEL}={_owner()}")["items"]
    folders = {job["metadata"]["name"]: job["metadata"].get("annotations", {}).get(_SCRATCH_NOTE) for job in jobs}
    return {name: is_alive(Path(folder)) for name, folder in folders.items() if folder}


def remove_dead_runs(api: Api, patience_s: float) -> list[str]:
    dead = [name for name, is_going_on in own_runs(api, patience_s).items() if not is_going_on]
    for name in dead:
        _delete(api, name)
    return [f"job {name}, with all that it owned" for name in dead]

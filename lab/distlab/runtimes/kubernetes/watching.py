"""Keeps the latest state of a run's pods, also of those that are gone."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from distlab.base.errors import LabError
from distlab.runtimes.kubernetes.api import Api
from distlab.runtimes.kubernetes.template import Json

_SHORTEST_ROUND_S = 1.0


class PodWatch:
    def __init__(self, api: Api, selector: str, on_change: Callable[[], None]) -> None:
        self._api = api
        self._selector = selector
        self._on_change = on_change
        self._changed = threading.Condition()
        self._is_wanted = True
        self.pods: dict[str, Json] = {}
        self.gone: set[str] = set()
        self.failure: LabError | None = None
        """Why the cluster can no longer be followed."""

    def start(self) -> None:
        threading.Thread(target=self._follow, name="distlab pods", daemon=True).start()

    def stop(self) -> None:
        self._is_wanted = False

    def fail(self, error: LabError) -> None:
        self.failure = self.failure or error
        self._tell()

    def wait(self, is_over: Callable[[], object], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or is_over(), seconds)

    def wait_for_news(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def _tell(self) -> None:
        self._on_change()
        with self._changed:
            self._changed.notify_all()

    def _follow(self) -> None:
        """A watch may end at any time, and its version may be too old by then. So each starts from a new listing."""
        try:
            while self._is_wanted:
                began = time.monotonic()
                listing = self._api.call("GET", "pods", labelSelector=self._selector)
                present = {pod["metadata"]["name"]: pod for pod in listing["items"]}
                self.gone = self.pods.keys() - present.keys()
                self.pods = self.pods | present
                self._tell()
                version = listing["metadata"]["resourceVersion"]
                for change, pod in self._api.changes("pods", version, labelSelector=self._selector):
                    name = pod["metadata"]["name"]
                    self.pods = self.pods | {name: pod}
                    self.gone = self.gone | {name} if change == "DELETED" else self.gone
                    self._tell()
                    if not self._is_wanted:
                        return
                time.sleep(max(0, began + _SHORTEST_ROUND_S - time.monotonic()))
        except LabError as error:
            self.fail(error)

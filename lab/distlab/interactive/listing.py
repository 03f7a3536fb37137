"""The clusters of this user that are up, and can be entered with `distlab shell`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distlab.base.caller import Caller
from distlab.runtimes import scratch
from distlab.scenario.model.scenario import Scenario

_SOCKET, _CARD = "shell.sock", "shell.json"
_LONGEST_SOCKET_PATH = 100


@dataclass(frozen=True)
class Listing:
    place: str
    """A scratch folder, which goes when its owner does, however that ends."""
    started_in: str
    since: float
    nodes: list[str]
    usual_node: str
    run_folder: str | None
    scenario_digest: str | None = None
    """Set while no job runs: the cluster is held after a failure, or was made for a shell."""

    def publish(self) -> None:
        draft = Path(self.place, f"{_CARD}.tmp")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(draft.with_name(_CARD))

    @contextlib.contextmanager
    def address(self) -> Iterator[str]:
        """The socket's path, in a form that is short enough to bind or dial."""
        path = os.path.join(self.place, _SOCKET)
        fd = os.open(self.place, os.O_RDONLY)
        try:
            yield path if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH else f"/proc/self/fd/{fd}/{_SOCKET}"
        finally:
            os.close(fd)


def live_clusters(caller: Caller) -> list[Listing]:
    """Newest first."""
    found = []
    for folder in scratch.live_folders(caller):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Listing(**json.loads((folder / _CARD).read_text())))
    return sorted(found, key=lambda listing: -listing.since)


def digest_of(scenario: Scenario) -> str:
    described = json.dumps(scenario.model_dump(mode="json", exclude={"warm"}), sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()

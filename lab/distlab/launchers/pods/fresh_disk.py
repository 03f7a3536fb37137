"""A container that starts again has its image's files and its volumes, and nothing that it wrote elsewhere."""

from __future__ import annotations

import json

from distlab.base.paths import is_within
from distlab.launchers.base import Layout
from distlab.protocol.events import FileChanged
from distlab.protocol.requests import ClearMemory, RunHelper

_REMOVE = """
import contextlib, json, os, sys
for path in json.load(sys.stdin):
    with contextlib.suppress(OSError):
        os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
"""


def remove_own_files(layout: Layout, node: str, is_new_pod: bool) -> None:
    """Removes the files that a pod has made. A new pod loses its emptyDirs too. What it overwrote stays changed."""
    history, pods = layout.history, layout.scenario.cluster.pods
    assert pods
    private = [history.absolute(each) for each in layout.scenario.cluster.private]
    lost = [history.absolute(each) for each in pods.empty_folders] if is_new_pod else []
    kept = [each for each in (*private, "/dev/shm") if each not in lost]
    firsts = {each.path: each for each in reversed(history.of(FileChanged)) if each.node == node}
    made = [
        path
        for path, change in firsts.items()
        if not change.existed and change.how not in ("remove", "rmdir", "move")
        if history.disk(node, path) == node and not any(is_within(path, each) for each in kept)
    ]
    # What a folder holds comes before it.
    paths = json.dumps(sorted(made, reverse=True))
    argv, env = [layout.python, "-ISc", _REMOVE], layout.environment(node)
    layout.connection.ask(node, RunHelper(argv=argv, env=env, cwd="/", stdin=paths))
    if is_new_pod:
        layout.connection.tell(node, ClearMemory())

"""Errors that may come of the condition `nfs`, and of which the history has no stale answer."""

from __future__ import annotations

import re

from distlab.checks.failure.failed_job import FailedJob
from distlab.scenario.model.conditions import Nfs

_HELD_OPEN = re.compile(r"Directory not empty|\.nfs[0-9a-f]{24}")
_NOT_THERE = re.compile(r"No such file or directory|Stale file handle")


def nfs_hints(failed: FailedJob) -> list[str]:
    if failed.first is None or not failed.scenario.cluster.conditions_of(Nfs):
        return []
    if failed.first.says(_HELD_OPEN):
        return ["on NFS a file that is removed while open stays as .nfs..., so close files, such as logs, before that"]
    if failed.first.says(_NOT_THERE) and not failed.history.run.watched:
        return ["that may be a stale answer from its node's cache of NFS; without --no-watch the lab can tell"]
    return []

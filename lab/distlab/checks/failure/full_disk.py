"""A job is not to blame when the machine's own disk fills under it."""

from __future__ import annotations

import re

from distlab.checks.failure.failed_job import FailedJob
from distlab.protocol.events import FaultFired, Remark

FULL_DISK = "full-disk"
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded")


def out_of_disk(failed: FailedJob) -> str | None:
    history, first = failed.history, failed.first
    is_planned = any(fault.kind == "disk-full" for fault in history.of(FaultFired))
    # torch.save does not pass the reason on, and other writers remove their file and so free the disk again.
    is_full = any(each.kind == FULL_DISK for each in history.of(Remark))
    if first is None or not (is_full or (first.says(_NO_SPACE) and not is_planned)):
        return None
    return (
        f"{first.actor} failed when this machine's disk filled. Free some space; the nodes' files are under "
        "DISTLAB_STATE_DIR (/var/tmp by default) on namespaces, and in the engine's storage on Docker"
    )

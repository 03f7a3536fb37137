"""Why namespaces may not be available, and what to do about it."""

from __future__ import annotations

import contextlib
import resource
from pathlib import Path

from distlab.base.errors import LabError

_BRIDGE_PORTS = 1023


def read_setting(name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys", name.replace(".", "/")).read_text())
    return None


def explain_failure(error: str) -> str:
    cures = {
        ("kernel.apparmor_restrict_unprivileged_userns", 1): "0",
        ("kernel.unprivileged_userns_clone", 0): "1",
        ("user.max_user_namespaces", 0): "15000",
    }
    for (name, blocking), cure in cures.items():
        if read_setting(name) == blocking:
            return f"{error}. This machine restricts user namespaces; allow them with `sudo sysctl -w {name}={cure}`"
    return f"{error}. The runtime needs Linux 5.11 or later with user namespaces, which most containers forbid"


def require_kernel_room(nodes: int) -> None:
    """Refuses a cluster that the kernel's limits would stop half-way."""
    if nodes > _BRIDGE_PORTS:
        raise LabError(f"{nodes} nodes do not fit on a Linux bridge, which has {_BRIDGE_PORTS} ports")
    needed = nodes + 4
    for kind in ("net", "mnt", "pid", "uts", "ipc"):
        name = f"user.max_{kind}_namespaces"
        if (limit := read_setting(name)) is not None and limit < needed:
            raise LabError(f"{nodes} nodes need more than {name}={limit}; run `sudo sysctl -w {name}={needed * 2}`")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * nodes + 200
    if hard < files:
        raise LabError(f"{nodes} nodes need {files} open files and the limit is {hard}; raise it with `ulimit -n`")
    if soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))

"""The lab's side of the namespaces runtime. The work is done by the keeper, a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE
from distlab.runtimes.base import (
    PACKAGE_FOLDER,
    PREFIX_LENGTH,
    SUBNET,
    ClusterPlan,
    Disk,
    Nodes,
    Runtime,
    Stream,
    mount_order,
    node_addresses,
)
from distlab.runtimes.namespaces.advice import explain_failure, require_kernel_room
from distlab.runtimes.namespaces.foreign_files import copy_foreign
from distlab.runtimes.namespaces.keeper_line import KeeperLine
from distlab.runtimes.namespaces.kept import KeptKeepers
from distlab.runtimes.namespaces.reception import CLUSTER
from distlab.runtimes.scratch import Scratch
from distlab.runtimes.sockets import SocketStream


class NamespacesRuntime(Runtime):
    name = "namespaces"
    fuse_advice = (
        "it needs /dev/fuse, open to you: `sudo modprobe fuse && sudo chmod 666 /dev/fuse`, "
        "or in a container `--device /dev/fuse`"
    )

    def __init__(self, caller: Caller) -> None:
        if sys.platform != "linux":
            raise LabError("namespaces exist only on Linux; use Docker, with an image")
        self._lock = threading.Lock()
        self._own: KeeperLine | None = None
        self._kept = KeptKeepers(caller)

    def start(self, plan: ClusterPlan, scratch: Scratch, tell: Callable[[str], None]) -> Nodes:
        require_kernel_room(len(plan.nodes))
        addresses = node_addresses(SUBNET, plan.nodes)
        nodes = Nodes({}, addresses, lambda: _remove(line, nodes.streams))
        (scratch.path / "plan.json").write_text(json.dumps(_describe(plan, addresses, scratch, nodes.unseeded)))
        line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with theirs, self._lock:
                self._keeper_for(plan, scratch).send(CLUSTER + bytes(scratch.path), theirs.fileno())
            for node in plan.nodes:
                message, fds, _, _ = socket.recv_fds(line, 1 << 16, 1, socket.MSG_CMSG_CLOEXEC)
                if not fds:
                    raise OSError(message.decode() or "the keeper of the namespaces died")
                nodes.streams[node] = SocketStream(socket.socket(fileno=fds[0]))
        except BaseException as error:
            nodes.remove()
            if isinstance(error, OSError):
                raise LabError(explain_failure(str(error))) from None
            raise
        return nodes

    def _keeper_for(self, plan: ClusterPlan, scratch: Scratch) -> KeeperLine:
        if plan.templates and (kept := self._kept.line_for(plan, scratch)):
            return kept
        if self._own is not None and not self._own.is_open:
            self._own.close()
            self._own = None
        self._own = self._own or KeeperLine.to_new_keeper(plan.system)
        return self._own

    def keep_warm(self, seconds: float) -> None:
        self._kept.stay_s = seconds

    @property
    def kept_by(self) -> list[int]:
        return self._kept.pids

    def end_kept(self) -> list[str]:
        return [f"the warm interpreters of process {pid}" for pid in self._kept.end_all()]

    def close(self) -> None:
        own, self._own = self._own, None
        if own is not None:
            own.close()
        self._kept.close()


def _describe(plan: ClusterPlan, addresses: dict[str, str], scratch: Scratch, unseeded: list[Disk]) -> dict[str, Any]:
    mounts: list[dict[str, Any]] = [{"source": str(PACKAGE_FOLDER), "path": PACKAGE}]
    places = [*(disk.path for disk in plan.disks), *(path for _, path in plan.system.read_only)]
    for index, mount in enumerate(mount_order(plan)):
        if not isinstance(mount, Disk):
            mounts.append({"source": mount[0], "path": mount[1]})
            continue
        disk = {"name": f"disk{index}", "path": mount.path, "shared": mount.shared, "lower": None}
        if mount.seed:
            try:
                disk["lower"] = scratch.lower_layers(f"disk{index}", mount.seed, mount.hidden)
                covered = [os.path.relpath(path, mount.path) for path in places]
                copy_foreign(mount.seed, scratch.top_layer(f"disk{index}"), {*mount.hidden, *covered})
            except OSError:
                unseeded.append(mount)
        mounts.append(disk)
    description = {
        "addresses": addresses,
        "prefix": PREFIX_LENGTH,
        "mounts": mounts,
        "links": plan.system.links,
        "hostnames": {node: plan.hostname(node) for node in plan.nodes},
        "shared_memory_bytes": plan.shared_memory_bytes,
    }
    description["devices"] = ["/dev/fuse"] if plan.has_fuse and os.path.exists("/dev/fuse") else []
    description["gpus"] = dict(zip(plan.nodes, plan.gpus, strict=False))
    if templates := plan.templates:
        common = {
            "argv": templates.argv,
            "folders": plan.system.import_path,
            "mounts": [mount for mount in mounts if "source" in mount],
            "links": plan.system.links,
        }
        description["templates"] = [
            common | {"env": dict(templates.variables), "count": templates.count},
            *(common | {"env": templates.variables_of(node), "count": 1} for node, _ in templates.apart),
        ]
    return description


def _remove(line: socket.socket, streams: dict[str, Stream]) -> None:
    """Hangs up, and waits for the other end to do so too, which it does when all is gone."""
    for stream in streams.values():
        stream.close()
    with line, contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_WR)
        while line.recv(1 << 16):
            pass

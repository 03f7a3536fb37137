"""The lab's side of the namespaces runtime. The work is done by the keeper, a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE, kit_command
from distlab.runtimes.base import (
    PACKAGE_FOLDER,
    PREFIX_LENGTH,
    ClusterPlan,
    Disk,
    Nodes,
    Runtime,
    Stream,
    System,
    mount_order,
    node_addresses,
)
from distlab.runtimes.namespaces.advice import explain_failure, require_kernel_room
from distlab.runtimes.namespaces.foreign_files import copy_foreign
from distlab.runtimes.scratch import Scratch
from distlab.runtimes.sockets import SocketStream

_SUBNET = "10.77.0.0"


class NamespacesRuntime(Runtime):
    name = "namespaces"

    def __init__(self, caller: Caller) -> None:
        if sys.platform != "linux":
            raise LabError("namespaces exist only on Linux; use Docker, with an image")
        self._lock = threading.Lock()
        self._keeper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self, plan: ClusterPlan, scratch: Scratch) -> Nodes:
        require_kernel_room(len(plan.nodes))
        addresses = node_addresses(_SUBNET, plan.nodes)
        nodes = Nodes({}, addresses, lambda: _remove(line, nodes.streams))
        (scratch.path / "plan.json").write_text(json.dumps(_describe(plan, addresses, scratch, nodes.unseeded)))
        line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with theirs, self._lock:
                keeper = self._connect(plan.system)
                socket.send_fds(keeper, [bytes(scratch.path)], [theirs.fileno()])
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

    def _connect(self, system: System) -> socket.socket:
        if self._keeper is None or self._keeper[0].poll() is not None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            command = kit_command(system.python, "distlab.runtimes.namespaces.keeper", str(PACKAGE_FOLDER.parent))
            env = system.agent_variables
            with theirs:
                # No other variable of the caller's may be in the memory of what becomes the nodes' process 1.
                # In a session of its own, Ctrl-C reaches only the lab, which then takes things down in order.
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env, cwd="/", start_new_session=True
                )
            self._keeper = process, ours
            if (greeting := ours.recv(1 << 16)) != b"ready":
                self.close()
                raise OSError(greeting.decode() or "the keeper of the namespaces did not start")
        return self._keeper[1]

    def close(self) -> None:
        if self._keeper is not None:
            process, line = self._keeper
            self._keeper = None
            line.close()
            process.wait()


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
    description["gpus"] = dict(zip(plan.nodes, plan.gpus, strict=False))
    if templates := plan.templates:
        description["templates"] = {
            "argv": templates.argv,
            "env": dict(templates.variables),
            "count": templates.count,
            "folders": plan.system.import_path,
            "mounts": [mount for mount in mounts if "source" in mount],
            "links": plan.system.links,
        }
    return description


def _remove(line: socket.socket, streams: dict[str, Stream]) -> None:
    """Hangs up, and waits for the other end to do so too, which it does when all is gone."""
    for stream in streams.values():
        stream.close()
    with line, contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_WR)
        while line.recv(1 << 16):
            pass

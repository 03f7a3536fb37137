"""One cluster's containers: a switch, and the nodes."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from distlab.base.errors import LabError
from distlab.protocol.node_paths import PACKAGE, kit_command
from distlab.runtimes.base import (
    PACKAGE_FOLDER,
    PREFIX_LENGTH,
    SHARED_MEMORY_BYTES,
    SUBNET,
    ClusterPlan,
    Nodes,
    node_addresses,
)
from distlab.runtimes.docker import engine, switch
from distlab.runtimes.docker.base_image import ensure_base_image
from distlab.runtimes.docker.gpus import gpu_settings
from distlab.runtimes.docker.one_off_container import command_settings
from distlab.runtimes.docker.stream import AttachedStream
from distlab.runtimes.docker.volumes import Volumes, volume_mount
from distlab.runtimes.parallel import in_parallel
from distlab.runtimes.scratch import Scratch

_FIRST_LINK = 100
# For the agent alone, which shapes the node's own network and traces the caller's processes.
_CAPABILITIES = ["NET_ADMIN", "SYS_PTRACE"]
_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0"}
# A node has ::1 and no link-local address, whose announcements would flood the bridge.
_IPV6_SYSCTLS = {"net.ipv6.conf.lo.disable_ipv6": "0", "net.ipv6.conf.default.disable_ipv6": "1"}
_IPV6_ON_LINKS = {"net.ipv6.conf.default.disable_ipv6": "0", "net.ipv6.conf.default.addr_gen_mode": "1"}


@dataclass(frozen=True)
class Abilities:
    """What the engine is taken to be able to do, until it refuses."""

    overlays: bool
    ipv6: bool = True


class Containers:
    def __init__(self, api: Any, plan: ClusterPlan, scratch: Scratch, abilities: Abilities, kit: bytes | None) -> None:
        """`kit` is the lab's own files, for an image. Without it, they and the system are mounted."""
        self._api = api
        self._plan = plan
        self._scratch = scratch
        self._abilities = abilities
        self._kit = kit
        self._labels = engine.labels_of(scratch)
        self._prefix = f"distlab-{scratch.id}"
        self._streams: list[AttachedStream] = []

    def start(self) -> Nodes:
        """Leaves nothing behind if it raises."""
        plan = self._plan
        nodes = Nodes({}, node_addresses(SUBNET, plan.nodes), self._remove)

        def start_node(index: int) -> None:
            node, gpus = plan.nodes[index], plan.gpus[index] if plan.gpus else ()
            arguments = [nodes.addresses[node], str(PREFIX_LENGTH), str(_FIRST_LINK + index)]
            container = self._create(node, "node", arguments, volumes.mounts_for(node), gpus)
            nodes.streams[node] = self._run(container)

        try:
            self._image = plan.system.image or ensure_base_image(self._api, plan.system.links)
            bridge = self._create("switch", "switch", [str(len(plan.nodes))], [], ())
            if self._kit is not None:
                self._api.put_archive(bridge, PACKAGE, self._kit)
            volumes = Volumes(self._api, plan, self._scratch, self._labels, self._abilities.overlays)
            nodes.unseeded = volumes.unseeded
            in_parallel(lambda at: self._run(bridge) if at < 0 else start_node(at), range(-1, len(plan.nodes)))
        except BaseException:
            with contextlib.suppress(LabError):
                self._remove()
            raise
        return nodes

    def _create(self, name: str, module: str, arguments: list[str], disks: list[Any], gpus: tuple[str, ...]) -> str:
        wires = volume_mount(f"{self._prefix}-switch", switch.FOLDER, self._labels)
        has_fuse, devices = self._plan.has_fuse and module == "node", gpu_settings(gpus)
        if has_fuse:
            devices["devices"] = [*devices.get("devices", []), "/dev/fuse"]
        ipv6 = _IPV6_SYSCTLS | (_IPV6_ON_LINKS if name in self._plan.with_ipv6 else {})
        host_config = self._api.create_host_config(
            mounts=[*self._system_mounts(is_read_only=module == "node"), wires, *disks],
            network_mode="none",
            cap_add=_CAPABILITIES + ["SYS_ADMIN"] * has_fuse,
            # SELinux would keep containers from the switch's socket, and from the caller's files.
            # AppArmor refuses every mount.
            security_opt=["label=disable"] + ["apparmor=unconfined"] * has_fuse,
            sysctls=_SYSCTLS | (ipv6 if self._abilities.ipv6 else {}),
            shm_size=self._plan.shared_memory_bytes.get(name, SHARED_MEMORY_BYTES),
            auto_remove=True,
            log_config={"type": "none"},
            **devices,
        )
        argv = [*kit_command(self._plan.system.python, f"{__package__}.{module}"), *arguments]
        settings = command_settings(argv, has_gpus=bool(gpus))
        settings["environment"] |= self._plan.system.agent_variables
        created = self._api.create_container(
            self._image,
            name=f"{self._prefix}-{name}",
            hostname=self._plan.hostname(name),
            user="0:0",
            stdin_open=True,
            network_disabled=True,
            labels=self._labels,
            host_config=host_config,
            **settings,
        )
        return str(created["Id"])

    def _system_mounts(self, is_read_only: bool) -> list[dict[str, Any]]:
        if self._kit is not None:
            return [volume_mount(f"{self._prefix}-kit", PACKAGE, self._labels) | {"ReadOnly": is_read_only}]
        # An engine on another machine has a /usr too, but not this folder.
        proof = self._scratch.path / "seen"
        proof.mkdir(exist_ok=True)
        pairs = [(str(proof), "/.distlab/seen"), (str(PACKAGE_FOLDER), PACKAGE), *self._plan.system.read_only]
        return [{"Type": "bind", "Source": source, "Target": path, "ReadOnly": True} for source, path in pairs]

    def _run(self, container: str) -> AttachedStream:
        self._streams.append(stream := AttachedStream(self._api, container))
        self._api.start(container)
        return stream

    def _remove(self) -> None:
        try:
            engine.remove_run(self._api, self._scratch)
        except engine.ENGINE_ERRORS as error:
            raise LabError(f"{engine.explain(error)}; `distlab clean` removes what is left") from None
        finally:
            for stream in self._streams:
                stream.close()

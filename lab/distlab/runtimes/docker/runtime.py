"""Makes a cluster's containers through the Docker SDK."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from docker.errors import APIError

from distlab.agent.netlink import mac_of
from distlab.agent.places import PACKAGE, kit_command
from distlab.errors import LabError
from distlab.runtimes.base import (
    PACKAGE_FOLDER,
    SHARED_MEMORY_BYTES,
    Build,
    ClusterPlan,
    NeedsImage,
    Nodes,
    Runtime,
    System,
    node_addresses,
)
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.base_image import ensure_base_image
from distlab.runtimes.docker.errand import command_settings
from distlab.runtimes.docker.gpus import engine_gpus, gpu_settings, may_have_gpus
from distlab.runtimes.docker.image import Image, examine
from distlab.runtimes.docker.network import create_network
from distlab.runtimes.docker.stream import AttachedStream
from distlab.runtimes.docker.volumes import Volumes
from distlab.runtimes.nvidia import Gpu
from distlab.runtimes.scratch import Scratch

# For the agent alone, which shapes the node's own network and traces the caller's processes.
_CAPABILITIES = ["NET_ADMIN", "SYS_PTRACE"]
_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0"}
# What an engine on another machine says, and what Docker Desktop does.
_CANNOT_SEE = ("bind source path does not exist", "is not shared from the host")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except engine.ENGINE_ERRORS as error:
        if any(sign in str(error) for sign in _CANNOT_SEE):
            raise NeedsImage("the engine cannot see this machine's files; give the nodes an `image`") from None
        raise LabError(engine.explain(error)) from None


class DockerRuntime(Runtime):
    name = "docker"
    is_worth_reusing = True

    def __init__(self) -> None:
        self._api = engine.connect()
        self._images: dict[str, Image] = {}
        self._gpus: dict[str, list[Gpu]] = {}
        self._image_lock = threading.Lock()

    @cached_property
    def _info(self) -> dict[str, Any]:
        return dict(self._api.info())

    def image_system(self, source: str | Build, tell: Callable[[str], None] = lambda _: None) -> System:
        from distlab.runtimes.docker.building import find_or_build, find_or_pull

        with self._image_lock, _explained():
            if isinstance(source, Build):
                name, details = f"the image of {source.dockerfile}", find_or_build(self._api, source, tell)
            else:
                name, details = f"the image {source}", find_or_pull(self._api, source, tell)
            if details["Id"] not in self._images:
                self._images[details["Id"]] = examine(self._api, name, details)
            return self._images[details["Id"]].system

    def gpus(self, system: System, is_required: bool = False) -> list[Gpu]:
        if system.image is None:
            return super().gpus(system)
        with _explained():
            if not (is_required or may_have_gpus(self._info)):
                return []
            if system.image not in self._gpus:
                self._gpus[system.image] = engine_gpus(self._api, system.image)
            return self._gpus[system.image]

    def start(self, plan: ClusterPlan, scratch: Scratch) -> Nodes:
        with _explained():
            if plan.system.image is None:
                try:
                    return self._start(plan, scratch, overlays=True)
                except APIError as error:
                    if "overlay" not in str(error):
                        raise
            return self._start(plan, scratch, overlays=False)

    def _start(self, plan: ClusterPlan, scratch: Scratch, overlays: bool) -> Nodes:
        api, labels, network = self._api, engine.labels_of(scratch), f"distlab-{scratch.id}"

        def remove() -> None:
            try:
                engine.remove_run(api, scratch)
            except engine.ENGINE_ERRORS as error:
                raise LabError(f"{engine.explain(error)}; `distlab clean` removes what is left") from None
            finally:
                for stream in nodes.streams.values():
                    stream.close()

        def start_node(node: str) -> None:
            gpus = dict(zip(plan.nodes, plan.gpus, strict=False)).get(node, ())
            host_config = api.create_host_config(
                mounts=[*binds, *volumes.mounts_for(node)],
                network_mode=network,
                cap_add=_CAPABILITIES,
                sysctls=_SYSCTLS,
                shm_size=SHARED_MEMORY_BYTES,
                auto_remove=True,
                log_config={"type": "none"},
                dns=["127.0.0.53"],
                **gpu_settings(gpus),
            )
            address = nodes.addresses[node]
            container = api.create_container(
                image,
                name=f"{network}-{node}",
                hostname=node,
                user="0:0",
                stdin_open=True,
                labels=labels,
                host_config=host_config,
                mac_address=mac_of(address).hex(":"),
                networking_config=api.create_networking_config(
                    {network: api.create_endpoint_config(ipv4_address=address)}
                ),
                **command_settings(kit_command(plan.system.python, "distlab.agent.main"), has_gpus=bool(gpus)),
            )["Id"]
            if plan.system.image:
                api.put_archive(container, "/", self._images[image].kit)
            nodes.streams[node] = AttachedStream(api, container)
            api.start(container)

        nodes = Nodes({}, {}, remove)
        try:
            image = plan.system.image or ensure_base_image(api, plan.system.links)
            nodes.addresses = node_addresses(create_network(api, network, labels), plan.nodes)
            nodes.has_own_root = any("rootless" in option for option in self._info.get("SecurityOptions") or [])
            binds = [] if plan.system.image else _read_only_mounts(plan, scratch)
            volumes = Volumes(api, plan, scratch, labels, overlays)
            nodes.unseeded = volumes.unseeded
            engine.in_parallel(start_node, plan.nodes)
        except BaseException:
            with contextlib.suppress(LabError):
                remove()
            raise
        return nodes

    def remove_leftovers(self) -> list[str]:
        with _explained():
            return engine.remove_dead_runs(self._api)

    def close(self) -> None:
        self._api.close()


def _read_only_mounts(plan: ClusterPlan, scratch: Scratch) -> list[dict[str, Any]]:
    # An engine on another machine has a /usr too, but not this folder.
    proof = scratch.path / "seen"
    proof.mkdir(exist_ok=True)
    pairs = [(str(proof), "/.distlab/seen"), (str(PACKAGE_FOLDER), PACKAGE), *plan.system.read_only]
    return [{"Type": "bind", "Source": source, "Target": path, "ReadOnly": True} for source, path in pairs]

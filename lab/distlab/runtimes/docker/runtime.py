"""Makes a cluster's containers through the Docker SDK."""

from __future__ import annotations

import contextlib
from typing import Any

from docker.errors import APIError

from distlab.agent.netlink import mac_of
from distlab.agent.places import PACKAGE, kit_command
from distlab.errors import LabError
from distlab.runtimes.base import (
    PACKAGE_FOLDER,
    SHARED_MEMORY_BYTES,
    ClusterPlan,
    Nodes,
    Runtime,
    node_addresses,
)
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.base_image import ensure_base_image
from distlab.runtimes.docker.network import create_network
from distlab.runtimes.docker.stream import AttachedStream
from distlab.runtimes.docker.volumes import Volumes
from distlab.runtimes.scratch import Scratch

# For the agent alone, which shapes the node's own network and traces the caller's processes.
_CAPABILITIES = ["NET_ADMIN", "SYS_PTRACE"]
_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0"}


class DockerRuntime(Runtime):
    name = "docker"
    is_worth_reusing = True

    def __init__(self) -> None:
        self._api = engine.connect()

    def start(self, plan: ClusterPlan, scratch: Scratch) -> Nodes:
        try:
            try:
                return self._start(plan, scratch, overlays=True)
            except APIError as error:
                if "overlay" not in str(error):
                    raise
                return self._start(plan, scratch, overlays=False)
        except engine.ENGINE_ERRORS as error:
            if "bind source path does not exist" in str(error):
                raise LabError("the engine cannot see this machine's files; give the nodes an `image`") from None
            raise LabError(engine.explain(error)) from None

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
            host_config = api.create_host_config(
                mounts=[*binds, *volumes.mounts_for(node)],
                network_mode=network,
                cap_add=_CAPABILITIES,
                sysctls=_SYSCTLS,
                shm_size=SHARED_MEMORY_BYTES,
                auto_remove=True,
                log_config={"type": "none"},
                dns=["127.0.0.53"],
            )
            address = nodes.addresses[node]
            container = api.create_container(
                image,
                kit_command(plan.system.python, "distlab.agent.main"),
                name=f"{network}-{node}",
                hostname=node,
                stdin_open=True,
                labels=labels,
                host_config=host_config,
                mac_address=mac_of(address).hex(":"),
                networking_config=api.create_networking_config(
                    {network: api.create_endpoint_config(ipv4_address=address)}
                ),
                use_config_proxy=False,
            )["Id"]
            nodes.streams[node] = AttachedStream(api, container)
            api.start(container)

        nodes = Nodes({}, {}, remove)
        try:
            image = ensure_base_image(api, plan.system.links)
            nodes.addresses = node_addresses(create_network(api, network, labels), plan.nodes)
            nodes.has_own_root = any("rootless" in option for option in api.info().get("SecurityOptions") or [])
            binds = _read_only_mounts(plan, scratch)
            volumes = Volumes(api, plan, scratch, labels, overlays)
            nodes.unseeded = volumes.unseeded
            engine.in_parallel(start_node, plan.nodes)
        except BaseException:
            with contextlib.suppress(LabError):
                remove()
            raise
        return nodes

    def remove_leftovers(self) -> list[str]:
        try:
            return engine.remove_dead_runs(self._api)
        except engine.ENGINE_ERRORS as error:
            raise LabError(engine.explain(error)) from None

    def close(self) -> None:
        self._api.close()


def _read_only_mounts(plan: ClusterPlan, scratch: Scratch) -> list[dict[str, Any]]:
    # An engine on another machine has a /usr too, but not this folder.
    proof = scratch.path / "seen"
    proof.mkdir(exist_ok=True)
    pairs = [(str(proof), "/.distlab/seen"), (str(PACKAGE_FOLDER), PACKAGE), *plan.system.read_only]
    return [{"Type": "bind", "Source": source, "Target": path, "ReadOnly": True} for source, path in pairs]

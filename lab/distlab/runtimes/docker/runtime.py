"""Makes a cluster's containers through the Docker SDK."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from docker.errors import APIError

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes.base import Build, ClusterPlan, NeedsImage, Nodes, NoFuse, Runtime, System
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.containers import Abilities, Containers
from distlab.runtimes.docker.gpus import engine_gpus, may_have_gpus
from distlab.runtimes.docker.image import Image, examine
from distlab.runtimes.nvidia import Gpu
from distlab.runtimes.scratch import Scratch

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
    fuse_advice = "the engine's machine needs /dev/fuse (`sudo modprobe fuse`), and must let containers have SYS_ADMIN"

    def __init__(self, caller: Caller) -> None:
        self._api = engine.connect(caller)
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

    def gpus(self, system: System, caller: Caller, is_required: bool = False) -> list[Gpu]:
        if system.image is None:
            return super().gpus(system, caller)
        with _explained():
            if not (is_required or may_have_gpus(self._info, caller)):
                return []
            if system.image not in self._gpus:
                self._gpus[system.image] = engine_gpus(self._api, system.image)
            return self._gpus[system.image]

    def start(self, plan: ClusterPlan, scratch: Scratch, tell: Callable[[str], None]) -> Nodes:
        kit = self._images[plan.system.image].kit if plan.system.image else None
        abilities = Abilities(overlays=kit is None)
        with _explained():
            has_own_root = any("rootless" in option for option in self._info.get("SecurityOptions") or [])
            while True:
                try:
                    nodes = Containers(self._api, plan, scratch, abilities, kit).start()
                except APIError as error:
                    if abilities.ipv6 and "disable_ipv6" in str(error):
                        abilities = dataclasses.replace(abilities, ipv6=False)
                    elif abilities.overlays and "overlay" in str(error):
                        abilities = dataclasses.replace(abilities, overlays=False)
                    elif plan.has_fuse and "/dev/fuse" in str(error):
                        raise NoFuse("the engine has no such device", self.fuse_advice) from None
                    else:
                        raise
                else:
                    nodes.has_own_root = has_own_root
                    return nodes

    def remove_leftovers(self) -> list[str]:
        with _explained():
            return engine.remove_dead_runs(self._api)

    def close(self) -> None:
        self._api.close()

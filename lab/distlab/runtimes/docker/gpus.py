"""Hands GPUs to containers.

A node on the caller's system has the driver's libraries already, in a /usr that NVIDIA's toolkit could not write
to, so it gets only the device files. An image needs the libraries too, which the engine adds on a device request.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from docker.errors import APIError
from docker.types import DeviceRequest

from distlab.base.caller import Caller
from distlab.base.errors import LabError
from distlab.runtimes import nvidia
from distlab.runtimes.docker import engine
from distlab.runtimes.docker.one_off_container import one_off_container

_CDI = "nvidia.com/gpu="


def gpu_settings(handles: tuple[str, ...]) -> dict[str, Any]:
    """The part of a container's host configuration that gives it these GPUs."""
    if not handles:
        return {}
    if handles[0].startswith("/"):
        return {"devices": [f"{path}:/dev/{os.path.basename(path)}:rw" for path in handles]}
    if handles[0].startswith(_CDI):
        return {"device_requests": [DeviceRequest(driver="cdi", device_ids=list(handles))]}
    return {"device_requests": [DeviceRequest(device_ids=list(handles), capabilities=[["gpu", "compute", "utility"]])]}


def may_have_gpus(info: dict[str, Any], caller: Caller) -> bool:
    """Asking takes a container, so `auto` asks only where something hints at a GPU."""
    return nvidia.has_driver(caller) or "nvidia" in (info.get("Runtimes") or {}) or bool(info.get("DiscoveredDevices"))


def engine_gpus(api: Any, image: str) -> list[nvidia.Gpu]:
    """The GPUs that a container of the image can get. The engine may be on another machine, so it is asked."""
    refusals = []
    for everything in ("all", f"{_CDI}all"):
        try:
            with one_off_container(api, image, list(nvidia.QUERY), **gpu_settings((everything,))) as done:
                found = [gpu for gpu, _ in nvidia.parse_report(done.output)]
        except APIError as error:
            refusals.append(engine.explain(error))
        else:
            # Every CDI specification names GPUs by index, and only the newer ones by UUID too.
            names = [gpu.uuid if everything == "all" else f"{_CDI}{gpu.index}" for gpu in found]
            return [dataclasses.replace(gpu, handles=(name,)) for gpu, name in zip(found, names, strict=True)]
    raise LabError(f"the engine gives containers no GPU ({refusals[0]}); it needs the NVIDIA Container Toolkit")

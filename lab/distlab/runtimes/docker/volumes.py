"""Disks as engine volumes. A container cannot mount an overlay, but the engine can mount one for it."""

from __future__ import annotations

from typing import Any

from distlab.runtimes.base import ClusterPlan, Disk
from distlab.runtimes.scratch import Scratch


def volume_mount(name: str, path: str, labels: dict[str, str]) -> dict[str, Any]:
    """The engine makes the volume along with the first container that names it."""
    return {"Type": "volume", "Source": name, "Target": path, "VolumeOptions": {"NoCopy": True, "Labels": labels}}


class Volumes:
    def __init__(self, api: Any, plan: ClusterPlan, scratch: Scratch, labels: dict[str, str], overlays: bool) -> None:
        self._api = api
        self._disks = plan.disks
        self._prefix = f"distlab-{scratch.id}"
        self._labels = labels
        self._lower: dict[Disk, str] = {}
        for index, disk in enumerate(plan.disks):
            if disk.seed and overlays:
                try:
                    self._lower[disk] = scratch.lower_layers(f"disk{index}", disk.seed, disk.hidden)
                except OSError:
                    continue
        self.unseeded = [disk for disk in plan.disks if disk.seed and disk not in self._lower]
        self._shared = [self._create(disk, "shared") for disk in plan.disks if disk.shared]

    def mounts_for(self, node: str) -> list[dict[str, Any]]:
        return self._shared + [self._create(disk, node) for disk in self._disks if not disk.shared]

    def _create(self, disk: Disk, owner: str) -> dict[str, Any]:
        name = f"{self._prefix}-{owner}-{self._disks.index(disk)}"
        mount = volume_mount(name, disk.path, self._labels)
        if lower := self._lower.get(disk):
            # The work folder ends up root's. As volumes, the layers are the engine's to remove.
            upper, work = (
                self._api.create_volume(f"{name}-{layer}", labels=self._labels)["Mountpoint"]
                for layer in ("upper", "work")
            )
            layers = f"lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on,volatile"
            mount["VolumeOptions"]["DriverConfig"] = {
                "Name": "local",
                "Options": {"type": "overlay", "device": "overlay", "o": layers},
            }
        return mount

"""A scenario as a Compose document: one service for each node."""

from __future__ import annotations

import json
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.scalarstring import LiteralScalarString

from distlab.base.caller import Caller
from distlab.base.paths import is_within
from distlab.cluster.caller_system import caller_system
from distlab.cluster.disks import inner_folders, mounted_files, plan_disks
from distlab.cluster.environment import base_environment
from distlab.compose.processes import plan_processes
from distlab.runtimes.base import SHARED_MEMORY_BYTES, Build, System
from distlab.scenario.loading.bundled import bundled_folder
from distlab.scenario.model.scenario import Scenario

_KIT, _STATE, _SEEDS = "/.distlab/kit", "/.distlab/state", "/.distlab/seeds"
_LAB_ONLY = ("PYTHONBREAKPOINT", "PYTHONPATH", "PATH", "USER", "LOGNAME")


@dataclass(frozen=True)
class Setting:
    """Where the file is to be, and what its nodes are made of."""

    folder: str
    source: str | Build | None
    project: str
    home: str
    """These two are the paths in the nodes."""
    run_folders: tuple[str, ...] = ()


def compose_document(scenario: Scenario, setting: Setting, caller: Caller) -> dict[str, Any]:
    nodes = scenario.cluster.node_names
    gpus = scenario.cluster.gpus if isinstance(scenario.cluster.gpus, int) else 0
    plain = scenario.cluster.model_copy(update={"conditions": []})
    processes = plan_processes(
        scenario.model_copy(update={"project": setting.project, "cluster": plain}), gpus, setting.home
    )
    system = System("python3") if setting.source else caller_system(scenario.project, caller)
    disks = _Disks(scenario, setting, system)
    plan = {
        "nodes": nodes,
        "jobs": processes.jobs,
        "timeout": scenario.timeout,
        "project": setting.project,
        **disks.plan,
        "files": _files(setting, processes.files),
        "kit": _KIT,
        "state": _STATE,
    }
    fixed = {name: value for name, value in base_environment(System(""), setting.home).items() if name not in _LAB_ONLY}
    environment = (
        fixed | dict(system.variables) | {name: None for job in scenario.jobs.values() for name in job.pass_env}
    )
    listing = ",\n ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in plan.items())
    common = _escaped(
        {
            **_image(setting),
            "environment": environment | {"DISTLAB_PLAN": LiteralScalarString(f"{{{listing}}}\n")},
            "volumes": disks.mounts,
            "entrypoint": [system.python, "-Ic", LiteralScalarString(Path(__file__).with_name("node.py").read_text())],
        }
    )
    services: dict[str, Any] = {}
    for index, node in enumerate(nodes):
        # YAML writes each of the common values once, and refers to it after that.
        service = services[node] = {"hostname": node, "command": _escaped(processes.lines.get(node, []))}
        service |= {"user": "0", "shm_size": SHARED_MEMORY_BYTES, **common}
        if gpus:
            ids = [str(index * gpus + each) for each in range(gpus)]
            service["deploy"] = {
                "resources": {"reservations": {"devices": [{"capabilities": ["gpu"], "device_ids": ids}]}}
            }
            service["environment"] = service["environment"] | {"NCCL_HOSTID": node}
    # Memory that no container holds is let go, so a second `up` does not find the first one's marks.
    volumes: dict[str, Any] = {"state": {"driver_opts": {"type": "tmpfs", "device": "tmpfs"}}}
    volumes |= {name: {} for name in disks.volumes}
    networks = {"default": {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}}
    return {"services": services, "networks": networks, "volumes": volumes}


class _Disks:
    def __init__(self, scenario: Scenario, setting: Setting, system: System) -> None:
        self._folder = setting.folder
        self.volumes: list[str] = []
        self.mounts: list[Any] = [f"state:{_STATE}"]
        self.plan: dict[str, Any] = {"folders": [_KIT], "private": {}, "shared": {}, "left_out": []}
        disks = plan_disks(scenario, setting.home, setting.run_folders)
        taken = [disk.path for disk in disks] + [path for _, path in system.read_only]

        def place_of(path: str) -> str:
            return setting.project + path.removeprefix(scenario.project) if is_within(path, scenario.project) else path

        self.plan["folders"] += map(place_of, inner_folders(scenario, setting.home, disks))
        for index, disk in enumerate(disks):
            place = place_of(disk.path)
            if disk.shared:
                self.volumes.append(f"shared{len(self.volumes)}")
                mount = {"type": "volume", "source": self.volumes[-1], "target": place, "volume": {"nocopy": True}}
                self.mounts.append(mount)
            elif disk.seed and not is_within(disk.path, scenario.project):
                self._bind(disk.seed, place)
                continue
            self.plan["folders"].append(place)
            if disk.seed:
                self._bind(disk.seed, seed := f"{_SEEDS}/{index}")
                self.plan["shared" if disk.shared else "private"][seed] = place
                inner = [os.path.relpath(path, disk.path) for path in taken if is_within(path, disk.path)]
                self.plan["left_out"] += [f"{seed}/{path}" for path in sorted({*disk.hidden, *inner} - {"."})]
        for path in mounted_files(scenario, setting.home):
            self._bind(path, path)
        # The empty image has no links such as /bin, so the folders behind them are mounted there.
        for source, path in [*system.read_only, *((os.path.realpath(link), link) for link, _ in system.links)]:
            if os.path.exists(source):
                self.mounts.append({"type": "bind", "source": source, "target": path, "read_only": True})

    def _bind(self, source: str, target: str) -> None:
        self.mounts.append({"type": "bind", "source": _near(source, self._folder), "target": target, "read_only": True})


def _near(path: str, folder: str) -> str:
    """Relative to the file where the two are likely to travel together."""
    relative = os.path.relpath(path, folder)
    return (
        path
        if relative.startswith("../../")
        else relative
        if relative.split("/")[0] in (".", "..")
        else f"./{relative}"
    )


def _image(setting: Setting) -> dict[str, Any]:
    if isinstance(source := setting.source, str):
        return {"image": source}
    if source is None:
        return {"build": {"context": str(bundled_folder("compose")), "dockerfile": "empty.Dockerfile"}}
    build = {"context": _near(source.context, setting.folder)}
    return {
        "build": build
        | {"dockerfile": os.path.relpath(source.dockerfile, source.context), "args": dict(source.arguments)}
    }


def _files(setting: Setting, of_launchers: dict[str, str]) -> dict[str, str]:
    """What each node gets unless it has such a file already."""
    files = {f"{_KIT}/distlab.py": "def record(*args, **kwargs): pass\n"}
    if setting.source is None:
        files["/etc/passwd"] = f"root:x:0:0::{setting.home}:/bin/sh\n"
        files["/etc/nsswitch.conf"] = "passwd: files\nhosts: files dns\n"
    return files | {posixpath.join(_KIT, path): text for path, text in of_launchers.items()}


def _escaped(value: Any) -> Any:
    """Compose would replace $NAME with the variables of whoever runs it."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return type(value)(value.replace("$", "$$")) if isinstance(value, str) else value

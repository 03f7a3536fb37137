"""Which writable folders a scenario's nodes get."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from distlab.base.errors import ScenarioError
from distlab.base.paths import absolute, compile_pattern, is_within
from distlab.runtimes.base import Disk
from distlab.scenario.model.scenario import Scenario


def require_mounts(scenario: Scenario, home: str) -> None:
    for typed in scenario.cluster.mounts:
        if not os.path.exists(path := absolute(typed, scenario.project, home)):
            raise ScenarioError(f"cannot mount {typed}: {path} does not exist")
    for typed in scenario.cluster.shared:
        if os.path.isfile(path := absolute(typed, scenario.project, home)):
            raise ScenarioError(f"cannot share {typed}: it is a file; share the folder that holds it")


def mounted_files(scenario: Scenario, home: str) -> list[str]:
    """Mounts that are single files. An overlay needs a folder, so each node gets a copy."""
    paths = (_place(typed, scenario.project, home) for typed in scenario.cluster.mounts)
    return [path for path in paths if os.path.isfile(path) and not is_within(path, scenario.project)]


def inner_folders(scenario: Scenario, home: str, disks: Iterable[Disk]) -> list[str]:
    """Shared folders that lie on another's disk, and so are made by no mount."""
    places = {_place(typed, scenario.project, home) for typed in scenario.cluster.shared}
    return sorted(places - {disk.path for disk in disks})


def _place(typed: str, project: str, home: str) -> str:
    """The project's links are there in the nodes too, so a folder behind one belongs where it points."""
    path = absolute(typed, project, home)
    return os.path.realpath(path) if is_within(path, project) else path


def plan_disks(scenario: Scenario, home: str, run_folders: Iterable[str]) -> tuple[Disk, ...]:
    project, cluster = scenario.project, scenario.cluster
    seeds = {project: project}
    for typed in cluster.mounts:
        path = _place(typed, project, home)
        if os.path.isdir(path) and not is_within(path, project):
            seeds[path] = os.path.realpath(path)
    hidden = [*run_folders, *_hidden_by(cluster.hide, project, home), *_private_to_home(project, home)]
    disks = {path: Disk(path) for path in ("/tmp", home)} | {path: Disk(path, seed) for path, seed in seeds.items()}
    for typed in cluster.shared + (["."] if cluster.shares_the_project else []):
        path = _place(typed, project, home)
        is_callers = is_within(absolute(typed, project, home), project) or any(is_within(path, s) for s in seeds)
        has_contents = is_callers and os.path.isdir(path) and not any(is_within(path, each) for each in hidden)
        disks[path] = Disk(path, os.path.realpath(path) if has_contents else None, shared=True)
    for typed in cluster.private:
        path = _place(typed, project, home)
        disks[path] = Disk(path)
    # A shared folder inside another needs no disk of its own, and a rename between the two must work.
    needed = [disk for disk in disks.values() if not (disk.shared and _holder_is_shared(disk, disks))]
    return tuple(_without(disk, hidden) for disk in needed)


def _holder_is_shared(disk: Disk, disks: dict[str, Disk]) -> bool:
    holders = [path for path in disks if path != disk.path and is_within(disk.path, path)]
    return bool(holders) and disks[max(holders, key=len)].shared


def _without(disk: Disk, hidden: list[str]) -> Disk:
    inside: list[str] = []
    for path in sorted(set(hidden)):
        is_in_seed = disk.seed and path != disk.seed and is_within(path, disk.seed) and os.path.lexists(path)
        if is_in_seed and not any(is_within(path, other) for other in inside):
            inside.append(path)
    return Disk(disk.path, disk.seed, disk.shared, tuple(os.path.relpath(path, disk.seed) for path in inside))


def _hidden_by(patterns: list[str], project: str, home: str) -> list[str]:
    found = []
    for pattern in patterns:
        literal = absolute(pattern, project, home)
        if os.path.lexists(literal) or not glob.has_magic(pattern):
            found.append(literal)
            continue
        regex, parts = compile_pattern(pattern, project, home), os.path.relpath(literal, project).split("/")
        fixed = next(index for index, part in enumerate([*parts, "*"]) if glob.has_magic(part))
        for parent, folders, files in os.walk(os.path.join(project, *parts[:fixed])):
            matching = {name for name in folders + files if regex.match(os.path.join(parent, name))}
            found += [os.path.join(parent, name) for name in matching]
            is_deep_enough = "**" not in pattern and parent[len(project) :].count("/") + 1 >= len(parts)
            folders[:] = [] if is_deep_enough else [name for name in folders if name not in matching]
    return found


def _private_to_home(project: str, home: str) -> list[str]:
    """Where the project is the home folder itself, its dot files hold the caller's keys and tokens."""
    return glob.glob(f"{glob.escape(home)}/.*") if is_within(home, project) else []

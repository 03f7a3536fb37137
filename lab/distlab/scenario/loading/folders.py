"""Checks the folders that a cluster shares, adds or hides."""

from __future__ import annotations

import os

from distlab.base.paths import absolute, is_within
from distlab.scenario.model.problems import Problem
from distlab.scenario.model.scenario import Scenario

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/boot")
_ALLOWED_BELOW = ("/usr/local", "/usr/share", "/usr/src", "/dev/shm")
"""Data and projects do live in folders below these."""


def check_folders(scenario: Scenario, home: str) -> None:
    cluster, project = scenario.cluster, scenario.project

    def places(key: str) -> list[str]:
        return [absolute(path, project, home) for path in getattr(cluster, key)]

    for key in ("shared", "private", "mounts"):
        for index, place in enumerate(places(key)):
            if place == "/" or (is_system(place) and (project == "/" or not is_within(place, project))):
                raise Problem(f"{place} belongs to the system that each node runs on", "cluster", key, index)
    shared = set(places("shared"))
    for index, place in enumerate(places("private")):
        if place in shared:
            raise Problem(f"{place} cannot be both shared and private", "cluster", "private", index)
        if place == project:
            advice = "the project is private to each node already, and this would empty it"
            raise Problem(advice, "cluster", "private", index)
    for index, place in enumerate(places("hide")):
        if place == project or not is_within(place, project):
            raise Problem(f"only what is inside the project can be hidden, not {place}", "cluster", "hide", index)
    if cluster.build is not None and not os.path.exists(cluster.build):
        raise Problem(f"{cluster.build} does not exist", "cluster", "build")


def is_system(place: str) -> bool:
    if any(is_within(place, folder) and place != folder for folder in _ALLOWED_BELOW):
        return False
    return place in ("/var", "/run") or any(is_within(place, folder) for folder in _SYSTEM)

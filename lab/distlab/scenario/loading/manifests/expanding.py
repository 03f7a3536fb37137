"""Replaces the key `manifest` of a scenario's document with what the manifest stands for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from distlab.base.caller import Caller, expand_home
from distlab.base.paths import absolute
from distlab.scenario.loading.manifests.code_paths import choose_project
from distlab.scenario.loading.manifests.objects import read_objects
from distlab.scenario.loading.manifests.translation import Translation, UsersChoices
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.commands import Variables
from distlab.scenario.model.document import Document, append, plain, put
from distlab.scenario.model.problems import Keys, Origins, Problem, brief
from distlab.scenario.model.registry import LAUNCHERS, traits_of
from distlab.scenario.model.scenario import Job

JOB = "main"


def expand_manifest(
    document: Document, overrides: Overrides, origins: Origins, folder: Path, caller: Caller, finds_project: bool
) -> None:
    """The document's own keys win. With `finds_project`, the project is the folder that holds the pods' script."""
    files = [
        Path(os.path.normpath(folder / expand_home(each, caller.home))) for each in _paths(document.pop("manifest"))
    ]
    launcher = next(name for name in LAUNCHERS if traits_of(name).runs_pods)
    put(document, ("jobs", JOB, "launcher"), _map(_map(document.get("jobs")).get(JOB)).get("launcher") or launcher)
    preview = plain(document)
    overrides.apply(preview, origins)
    cluster, job = _map(preview.get("cluster")), _map(_map(preview["jobs"]).get(JOB))
    choices = _choices(cluster, job)
    shown = [caller.shorten(file) for file in files]
    translation = Translation(read_objects(zip(files, shown, strict=True)), str(shown[0]), choices)
    if finds_project and not preview.get("project"):
        document["project"] = preview["project"] = str(choose_project(files[0], caller.folder, translation.scripts))
    project = os.path.realpath(folder / expand_home(str(preview.get("project") or "."), caller.home))
    pods, shared, private = translation.finish(project, caller.home_in_nodes, files)
    count = cluster.get("nodes")
    ranks = [pod.ranks for pod in pods.members][: count if isinstance(count, int) and count > 0 else None]
    derived: dict[Keys, Any] = {
        ("cluster", "pods"): pods.model_dump(mode="json", exclude_defaults=True),
        ("cluster", "nodes"): len(pods.members),
        ("cluster", "gpus"): "simulated" if any(pod.gpus for pod in pods.members) else "none",
        ("jobs", JOB, "command"): translation.command,
        ("jobs", JOB, "ranks_per_node"): ranks[0] if len(set(ranks)) == 1 else ranks,
    }
    for keys, value in derived.items():
        if _map(document.get("cluster") if keys[0] == "cluster" else document["jobs"][JOB]).get(str(keys[-1])) is None:
            origins.replace(put(document, keys, value), translation.manifest.job.place)

    def resolved(path: str) -> str:
        return absolute(path if path.startswith("~") else pods.links.get(path, path), project, caller.home_in_nodes)

    decided = {resolved(each) for key in ("shared", "private") for each in _texts(cluster.get(key))}
    for key, places in (("shared", shared), ("private", private)):
        for keys in append(document, ("cluster", key), [each for each in places if resolved(each) not in decided]):
            origins.replace(keys, translation.manifest.job.place)


def _paths(given: object) -> list[str]:
    paths = given if isinstance(given, list) else [given]
    if not paths or not all(isinstance(each, str) and each.strip() and "\0" not in each for each in paths):
        raise Problem(f"expected a file's path, or a list of them, not {brief(given)}", "manifest")
    return _texts(paths)


def _map(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _texts(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _choices(cluster: dict[str, Any], job: dict[str, Any]) -> UsersChoices:
    """A bad value counts for nothing here. It is refused with its line when the whole scenario is read."""
    try:
        variables = TypeAdapter(Variables).validate_python(job.get("env") or {})
    except ValidationError:
        variables = {}
    try:
        command = Job.model_validate({"command": job["command"]}).argv if job.get("command") else None
    except ValidationError:
        command = [str(job["command"])]
    folders = {each.rstrip("/") for key in ("shared", "private", "mounts") for each in _texts(cluster.get(key))}
    has_image = bool(cluster.get("image") or cluster.get("build"))
    return UsersChoices(command, variables, set(_texts(job.get("pass_env"))), folders, has_image)

"""Changes to a scenario from the command line or from a test."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.yaml_reader import read_value
from distlab.scenario.model.document import Document, append, expand, first_absent, put, starts_with
from distlab.scenario.model.problems import Keys, Origins, Problem, brief, unknown
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Scenario

_REPLACES = {
    "nodes": "cluster.nodes",
    "gpus": "cluster.gpus",
    "image": "cluster.image",
    "build": "cluster.build",
    "ranks_per_node": "jobs.*.ranks_per_node",
    "launcher": "jobs.*.launcher",
    "independent": "jobs.*.independent",
    "command": "jobs.main.command",
    "replicas": "checks.replicas",
    "resume_command": "checks.resume.command",
    "budget": "audit.budget",
}
_EXTENDS = {
    "shared": "cluster.shared",
    "private": "cluster.private",
    "mount": "cluster.mounts",
    "mounts": "cluster.mounts",
    "hide": "cluster.hide",
    "condition": "cluster.conditions",
    "conditions": "cluster.conditions",
    "rank_zero_only": "checks.rank_zero_only",
    "pass_env": "jobs.*.pass_env",
    "accept": "accept",
}


@dataclass
class Overrides:
    """Values by dotted path. `jobs.*` is every foreground job, and `jobs.main` falls back to the first."""

    replace: dict[str, Any] = field(default_factory=dict)
    extend: dict[str, list[Any]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict, compare=False)
    """What to blame for a bad value at each path, such as "--nodes"."""

    @classmethod
    def from_options(cls, **options: Any) -> Overrides:
        """Takes the command line's options by their Python names. None means that one was not given."""
        overrides = cls()
        known = [*_REPLACES, *_EXTENDS, "env", "set", "check", "skip", "until_step", *Scenario.model_fields]
        if options.get("until") is not None and options.get("until_step") is not None:
            raise ScenarioError("--until and --until-step both say when to stop; give one of them")
        if options.get("resume_command") is not None and "resume" in _items(options.get("skip")):
            raise ScenarioError("--skip: resume is both asked for and skipped")
        for name, value in options.items():
            if name not in known and "." not in name:
                raise ScenarioError(unknown("option", name, dict.fromkeys(known)))
            if value is not None:
                overrides._take(name, value)
        # An image and a Dockerfile are two answers to one question, so either replaces the other.
        for given, other in (("cluster.image", "cluster.build"), ("cluster.build", "cluster.image")):
            if overrides.replace.get(given):
                overrides.replace.setdefault(other, None)
        return overrides

    @classmethod
    def from_keywords(cls, options: Mapping[str, Any]) -> Overrides:
        """For a Python caller: an error blames a keyword, as it was typed, and not the flag that it stands for."""
        overrides = cls.from_options(**options)
        for path, label in overrides.labels.items():
            overrides.labels[path] = re.sub(r"^--([\w-]+)", lambda flag: flag[1].replace("-", "_"), label)
        return overrides

    def _take(self, name: str, value: Any) -> None:
        label = name if "." in name else f"--{name.replace('_', '-')}"
        if name == "env":
            self._take_variables(value)
        elif name in ("check", "skip"):
            for check in _items(value):
                self._switch(str(check), name == "check", label)
        elif name == "until_step":
            self._replace("until", {"step": value}, label)
        elif name == "set":
            for path, setting in _settings(value).items():
                self._replace(path, setting, f"--set {path}")
        elif name in _EXTENDS:
            parse = {"cluster.conditions": read_condition, "accept": _acceptance}.get(_EXTENDS[name])
            items = [parse(item) if parse and isinstance(item, str) else item for item in _items(value)]
            self._extend(_EXTENDS[name], items, label)
        elif not (name == "command" and value in ([], ())):
            self._replace(_REPLACES.get(name, name), value, label)

    def _switch(self, check: str, is_on: bool, label: str) -> None:
        installed = installed_checks()
        if check not in installed.by_name and check not in installed.broken:
            known = [name for name, each in installed.by_name.items() if each.has_key]
            raise ScenarioError(f"{label}: {unknown('check', check, known)}")
        if self.replace.get(f"checks.{check}") is (not is_on):
            raise ScenarioError(f"{label}: {check} is both asked for and skipped")
        self._replace(f"checks.{check}", is_on, label)

    def _take_variables(self, value: Any) -> None:
        if isinstance(value, Mapping):
            entries = [(str(name), "=", text) for name, text in value.items()]
        else:
            entries = [str(entry).partition("=") for entry in _items(value)]
        for name, equals, text in entries:
            if not name:
                raise ScenarioError("--env: expected NAME or NAME=VALUE, and the name is missing")
            if equals:
                self._replace(f"jobs.*.env.{name}", text, "--env")
            else:
                self._extend("jobs.*.pass_env", [name], "--env")

    def _replace(self, path: str, value: Any, label: str) -> None:
        self.replace[path] = value
        self.labels[path] = label

    def _extend(self, path: str, items: list[Any], label: str) -> None:
        if items:
            self.extend.setdefault(path, []).extend(items)
            self.labels[path] = label

    def apply(self, document: Document, origins: Origins) -> None:
        """Changes `document` in place, and notes in `origins` which values are now ours."""
        # Outer values go first, so that `jobs` is there before `jobs.*.env.NAME` is set in it.
        replacements = sorted(self.replace.items(), key=lambda item: item[0].count("."))
        for changes, adding in ((replacements, False), (list(self.extend.items()), True)):
            for path, value in changes:
                label = self.labels.get(path, f"override {path}")
                try:
                    for keys in expand(document, path):
                        _change_axes(document, keys, value, adding, origins, label)
                        if len(made := first_absent(document, keys)) < len(keys) or keys[0] not in document:
                            origins.note(made, label)
                        for changed in _change(document, keys, value, adding):
                            origins.replace(changed, label)
                except Problem as problem:
                    raise ScenarioError(Origins(label).explain(problem)) from None


def _change(document: Document, keys: Keys, value: Any, adding: bool) -> list[Keys]:
    checks = document.get("checks")
    old = checks.get(keys[1]) if isinstance(checks, dict) and len(keys) == 2 and keys[0] == "checks" else None
    if value is True and old and isinstance(old, dict | list):
        return []  # A check that has settings is on already, and keeps them.
    return append(document, keys, value) if adding else [put(document, keys, value)]


def _change_axes(document: Document, keys: Keys, value: Any, adding: bool, origins: Origins, label: str) -> None:
    """Keeps the matrix from undoing an override: a replaced axis goes, and a wider one takes the change."""
    matrix = document.get("matrix")
    for axis, choices in list(matrix.items()) if isinstance(matrix, dict) else []:
        try:
            places = expand(document, axis)
        except Problem:
            continue  # Reported with its line when the matrix is checked.
        if not adding and any(starts_with(place, keys) for place in places):
            del document["matrix"][axis]
        elif wider := next((place for place in places if starts_with(keys, place)), None):
            choices = document["matrix"][axis] = choices if isinstance(choices, list) else [choices]
            for index in range(len(choices)):
                for changed in _change(document, ("matrix", axis, index, *keys[len(wider) :]), value, adding):
                    origins.replace(changed, label)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _settings(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    settings = {}
    for entry in _items(value):
        path, equals, text = str(entry).partition("=")
        if not equals:
            raise ScenarioError(f"--set: expected KEY=VALUE, as in cluster.nodes=4, not {brief(entry)}")
        path = path.strip()
        keys = tuple(path.split(".", 1 if path.startswith("matrix.") else -1))
        settings[path] = read_value(text, keys, f"--set {path}")
    return settings


def read_condition(text: str) -> Any:
    """The value of `--condition`, as a file would hold it."""
    keys = ("cluster", "conditions", 0)
    named = re.fullmatch(r"\s*([\w-]+)\s*[:=](.*)", text, re.DOTALL)
    if not named:
        return read_value(text, keys, "--condition")
    name, parameters = named[1], named[2].strip()
    if not parameters.startswith(("{", "[")):
        # The brackets are a nuisance in a shell: `busy-ports=80,81` and `late-node=seconds=2` do without.
        if re.match(r"[\w-]+\s*[:=]", parameters):
            parameters = "{" + re.sub(r"\s*[:=]\s*", ": ", parameters) + "}"
        elif "," in parameters:
            parameters = f"[{parameters}]"
    return {name: read_value(parameters, (*keys, name), "--condition")}


def _acceptance(text: str) -> dict[str, Any]:
    kind, colon, where = text.partition(":")
    if not colon:
        return {"kind": kind}
    if not where.strip():
        # As after a shell variable that is not set. It must not come to accept everything.
        raise ScenarioError(
            f"--accept: no pattern follows {brief(text)}; give one, or leave the colon out to accept all"
        )
    is_about_ports = kind in (known := installed_checks().kinds) and known[kind].is_about_a_port
    return {"kind": kind, "port" if is_about_ports and where.isdecimal() else "path": where}

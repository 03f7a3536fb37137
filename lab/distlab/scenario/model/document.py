"""A scenario as plain maps and lists, and the dotted paths that address its values."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from distlab.scenario.model import limits
from distlab.scenario.model.conditions import Condition, dump_condition
from distlab.scenario.model.parts import is_on
from distlab.scenario.model.problems import Keys, Problem, brief, unknown
from distlab.scenario.model.scenario import Scenario

Document = dict[str, Any]


def plain(value: Any, keys: Keys = ()) -> Any:
    """A deep copy of what a Python caller gave, in the types that YAML has."""
    if len(keys) > limits.NESTING:
        raise Problem(f"nested deeper than the limit of {limits.NESTING} levels", *keys[:3])
    if isinstance(value, Condition):
        return dump_condition(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return {str(key): plain(item, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, (*keys, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise Problem(f"{brief(value)} is not text, a finite number, a list or a map", *keys)


def document_of(scenario: Scenario, *, defaults: bool = False) -> Document:
    """The document that resolves to `scenario`. A launcher that nobody chose is left to follow `warm`."""
    document = scenario.model_dump(mode="json", by_alias=True, exclude_defaults=not defaults)
    if not defaults and not scenario.checks:
        document.pop("checks", None)
    for name, job in scenario.jobs.items():
        if "launcher" in job.model_fields_set:
            document["jobs"][name]["launcher"] = job.launcher
        else:
            document["jobs"][name].pop("launcher", None)
    return document


def expand(document: Document, path: str) -> list[Keys]:
    """The places that a dotted path means: several for `jobs.*`."""
    head, _, rest = path.partition(".")
    if "" in path.split("."):
        raise Problem(f"{brief(path)} is not a dotted path such as cluster.nodes")
    if head == "matrix" and rest:
        return [(head, rest)]
    if head != "jobs" or not rest:
        return [tuple(path.split("."))]
    given = document.get("jobs")
    jobs = given if isinstance(given, dict) else {}
    foreground = [n for n, job in jobs.items() if not (isinstance(job, dict) and is_on(job.get("background")))]
    name = max((n for n in jobs if f"{rest}.".startswith(f"{n}.")), key=len, default=rest.partition(".")[0])
    inner = rest[len(name) + 1 :]
    if name == "*":
        names = foreground
    elif name == "main" and name not in jobs and foreground:
        names = foreground[:1]
    elif name in jobs or not jobs or inner in ("", "command"):
        names = [name]
    else:
        raise Problem(unknown("job", name, jobs))
    below = inner.split(".", 1 if inner.startswith(("env.", "options.")) else -1) if inner else []
    return [("jobs", each, *below) for each in names]


def put(document: Any, keys: Keys, value: Any) -> Keys:
    """Sets a value, making the maps above it. Returns the keys, with list indexes as numbers."""
    holder, keys = _holder(document, keys)
    holder[keys[-1]] = plain(value, keys)
    return keys


def append(document: Any, keys: Keys, items: list[Any]) -> list[Keys]:
    """Adds to a list, which may be absent or written as its one item. Returns the keys of the new items."""
    holder, keys = _holder(document, keys)
    old = holder[keys[-1]]
    old = old if isinstance(old, list) else [] if old is None else [old]
    holder[keys[-1]] = old + plain(items, keys)
    return [(*keys, len(old) + index) for index in range(len(items))]


def _holder(document: Any, keys: Keys) -> tuple[Any, Keys]:
    holder, walked = document, list[str | int]()
    for key in keys:
        if walked:
            if holder[walked[-1]] is None:
                is_index = str(key).isdecimal() and walked[-1] not in ("env", "options")
                holder[walked[-1]] = [] if is_index else {}
            elif isinstance(holder[walked[-1]], bool) and (walked[:-1] == ["checks"] or walked == ["audit"]):
                holder[walked[-1]] = {}
            elif holder[walked[-1]] == key:
                holder[walked[-1]] = {key: None}  # A condition's bare name is about to get a parameter.
            holder = holder[walked[-1]]
        if isinstance(holder, list):
            if not (str(key).isdecimal() and len(str(key)) < 9 and int(key) < len(holder)):
                raise Problem(f"is a list of {len(holder)}, counted from 0, and has no item {key}", *walked)
            key = int(key)
        elif isinstance(holder, dict):
            holder.setdefault(key, None)
        else:
            raise Problem(f"is {brief(holder)}, which has no key {brief(key)}", *walked)
        walked.append(key)
    return holder, tuple(walked)


def first_absent(document: Any, keys: Keys) -> Keys:
    """The outermost map that setting `keys` would make; `keys` itself if it would make none."""
    walked: Keys = ()
    for key in keys:
        if isinstance(document, list) and str(key) in map(str, range(len(document))):
            key = int(key)
        elif not isinstance(document, dict) or key not in document:
            return (*walked, key)
        document, walked = document[key], (*walked, key)
    return walked


def starts_with(keys: Keys, prefix: Keys) -> bool:
    return list(map(str, keys[: len(prefix)])) == list(map(str, prefix))

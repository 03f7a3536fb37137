"""A scenario's matrix, as one plain scenario for each combination of values."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distlab.base.errors import ScenarioError
from distlab.scenario.model.document import Document, document_of, expand, plain, put, starts_with
from distlab.scenario.model.problems import Origins, Problem, unknown
from distlab.scenario.model.resolving import resolve
from distlab.scenario.model.scenario import Scenario

_LONGEST_VALUE = 32
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Cell:
    name: str
    """Such as "nodes-4_launcher-env"; empty where there is no matrix."""
    values: dict[str, Any]
    scenario: Scenario


def cells(scenario: Scenario) -> list[Cell]:
    """Every cell, the last axis changing fastest."""
    try:
        return build_cells(scenario)
    except Problem as problem:
        raise ScenarioError(Origins().explain(problem)) from None


def select_cell(cells: Sequence[Cell], name_or_index: str | int) -> Cell:
    """The cell of that name, or at that position counted from 0."""
    for index, cell in enumerate(cells):
        if str(name_or_index) in (cell.name, str(index)):
            return cell
    if not any(cell.name for cell in cells):
        raise ScenarioError(f"there is no cell {name_or_index!r}: the scenario has no matrix")
    problem = unknown("cell", name_or_index, [cell.name for cell in cells])
    raise ScenarioError(f"{problem} (or give an index from 0 to {len(cells) - 1})")


def build_cells(scenario: Scenario) -> list[Cell]:
    """As `cells`, but raises a Problem, which the loader can give a line."""
    if not scenario.matrix:
        return [Cell("", {}, scenario)]
    document = document_of(scenario)
    axes = document.pop("matrix")
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    built = []
    for name, values in zip(_names(combinations), combinations, strict=True):
        filled = with_values(document, values)
        try:
            built.append(Cell(name, values, resolve(filled)))
        except Problem as problem:
            raise blame_axis(problem, scenario, name, values) from None
    return built


def with_values(document: Document, values: dict[str, Any]) -> Document:
    filled: Document = plain(document)
    for axis in sorted(values, key=lambda axis: axis.count(".")):
        try:
            for keys in expand(filled, axis):
                put(filled, keys, values[axis])
        except Problem as problem:
            raise Problem(Origins().explain(problem), "matrix", axis) from None
    return filled


def blame_axis(problem: Problem, scenario: Scenario, name: str, values: dict[str, Any]) -> Problem:
    """A cell's problem, moved to the axis value that is at fault if one is."""
    if not values:
        return problem
    document = document_of(scenario)
    for axis, value in values.items():
        for keys in expand(document, axis):
            if starts_with(problem.keys, keys) or (problem.keys[1:] and starts_with(keys, problem.keys)):
                index = scenario.matrix[axis].index(value)
                return Problem(problem.message, "matrix", axis, index, *problem.keys[len(keys) :])
            if problem.keys == keys[:1] and keys[0] not in Scenario.model_fields:
                return Problem(problem.message, "matrix", axis)
    return Problem(f"{problem.message} (in the matrix cell {name})", *problem.keys)


def _names(combinations: list[dict[str, Any]]) -> list[str]:
    labels = _labels(list(combinations[0]))
    names = ["_".join(f"{labels[axis]}-{_spell(value)}" for axis, value in values.items()) for values in combinations]
    # Some file systems ignore case. A digest of the values, unlike a counter, outlives edits to other cells.
    uses = Counter(name.lower() for name in names)
    return [
        name if uses[name.lower()] == 1 and len(name) <= _LONGEST_NAME else _with_digest(name, values)
        for name, values in zip(names, combinations, strict=True)
    ]


def _with_digest(name: str, values: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_NAME - 9].rstrip('-_.')}-{digest}"


def _labels(axes: list[str]) -> dict[str, str]:
    """For each axis, the shortest end of its path that tells it from the others."""
    labels = {}
    for axis in axes:
        parts = axis.split(".")
        others = [other.split(".") for other in axes if other != axis]
        length = 1
        while length < len(parts) and (
            parts[-length].isdigit() or any(other[-length:] == parts[-length:] for other in others)
        ):
            length += 1
        labels[axis] = _safe(".".join(parts[-length:])) or "axis"
    return labels


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        text = "-".join(f"{key}-{_spell(item)}" for key, item in value.items())
    elif isinstance(value, list):
        text = "-".join(map(_spell, value))
    else:
        text = str(value).lower() if value is None or isinstance(value, bool) else str(value)
    text = _safe(text) or "none"
    # What tells long values apart, such as commands and paths, is usually their end.
    return text if len(text) <= _LONGEST_VALUE else re.sub(r"^[^-]*-(?=.{8})", "", text[-_LONGEST_VALUE:])


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")

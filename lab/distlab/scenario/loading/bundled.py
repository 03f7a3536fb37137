"""The scenarios and Compose files that ship with the lab."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[2]


def bundled_folder(name: Literal["scenarios", "compose"]) -> Path:
    """Inside the package in a wheel; at the top of the repository in a checkout."""
    in_wheel = _PACKAGE / "bundled" / name
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent.parent / name


def bundled_scenarios() -> dict[str, Path]:
    """Each file by name: FOLDER for FOLDER/scenario.yaml, FOLDER/NAME for FOLDER/NAME.scenario.yaml."""
    root = bundled_folder("scenarios")
    found = {}
    for file in root.rglob("*scenario.yaml"):
        relative = file.relative_to(root)
        if any(part.startswith(".") for part in relative.parts):
            continue
        if file.name == "scenario.yaml":
            found[relative.parent.as_posix()] = file
        elif file.name.endswith(".scenario.yaml"):
            found[relative.as_posix().removesuffix(".scenario.yaml")] = file
    return dict(sorted(found.items()))


def bundled_names() -> list[str]:
    return list(bundled_scenarios())

"""What the Tab key offers."""

from __future__ import annotations

import glob
import os


def runtimes() -> list[str]:
    from distlab.runtimes.registry import RUNTIMES

    return ["auto", *RUNTIMES]


def launchers() -> list[str]:
    from distlab.scenario.model.registry import LAUNCHERS

    return list(LAUNCHERS)


def conditions() -> list[str]:
    from distlab.scenario.model.conditions import CONDITIONS

    return list(CONDITIONS)


def kinds() -> list[str]:
    from distlab.scenario.model.registry import installed_checks

    return list(installed_checks().kinds)


def kinds_and_checks() -> list[str]:
    from distlab.scenario.model.registry import installed_checks

    return list(dict.fromkeys([*kinds(), *installed_checks().by_name]))


def checks() -> list[str]:
    from distlab.scenario.model.registry import installed_checks

    return [name for name, check in installed_checks().by_name.items() if check.has_key]


def scenarios(incomplete: str) -> list[str]:
    from distlab.scenario.loading.bundled import bundled_names

    files = [path for path in _paths(incomplete) if path.endswith((".yaml", ".yml")) or os.path.isdir(path)]
    return list(dict.fromkeys([*files, *bundled_names()]))


def runs(incomplete: str) -> list[str]:
    return list(dict.fromkeys(filter(os.path.isdir, [*_paths(".distlab/runs/"), *_paths(incomplete)])))


def _paths(start: str) -> list[str]:
    return sorted(glob.glob(f"{glob.escape(start)}*"))

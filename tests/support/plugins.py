"""Checks from other packages, for tests."""

import contextlib
import re
import shutil
from pathlib import Path

from distlab.scenario.model.registry import installed_checks

EXAMPLE = Path(__file__).parents[2] / "docs/examples/team-checks"


def write_package(folder, name, entry_points):
    """Leaves in a folder what pip would, for a PYTHONPATH."""
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[distlab.checks]\n{entry_points}\n")
    return str(folder)


def install_example(folder):
    lines = re.search(r'"distlab.checks"\]\n(.*)', (EXAMPLE / "pyproject.toml").read_text(), re.DOTALL)[1]
    write_package(folder, "team_checks", lines.replace('"', ""))
    shutil.copy(EXAMPLE / "team_checks.py", folder)
    return str(folder)


@contextlib.contextmanager
def installed(*checks):
    """In this process alone."""
    try:
        for check in checks:
            installed_checks().add_foreign(check.name, check)
        yield
    finally:
        installed_checks.cache_clear()

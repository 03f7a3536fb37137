"""Copies of the bundled scenarios, in which tests plant mistakes."""

import shutil
from pathlib import Path

SCENARIOS = Path(__file__).parents[2] / "scenarios"


def copy_scenario(project, name):
    shutil.copytree(SCENARIOS / name, project.path, dirs_exist_ok=True)
    return project


def plant(project, name, right, wrong):
    """Replaces the one place in a file that holds some text."""
    path = project.path / name
    text = path.read_text()
    assert text.count(right) == 1, f"{name} holds {right!r} {text.count(right)} times"
    path.write_text(text.replace(right, wrong))

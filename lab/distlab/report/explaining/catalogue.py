"""Which checks report which kinds of finding, and the text about each kind."""

from __future__ import annotations

from importlib import resources

from distlab.scenario.model.declarations import DeclaredCheck, FindingKind
from distlab.scenario.model.registry import CHECKS, installed_checks


def all_checks() -> list[DeclaredCheck]:
    return list(installed_checks().by_name.values())


def built_in_checks() -> list[DeclaredCheck]:
    # The registry loads the lab's own checks before those of other packages.
    return all_checks()[: len(CHECKS)]


def checks_reporting(kind: str, among: list[DeclaredCheck]) -> list[DeclaredCheck]:
    return [check for check in among if any(each.name == kind for each in check.kinds)]


def text_of(kind: FindingKind) -> str:
    """Markdown whose headings are of the fourth level, so that it fits under the kind's own heading in the manual."""
    file = resources.files(__package__) / "kinds" / f"{kind.name}.md"
    return file.read_text(encoding="utf-8").strip() if file.is_file() else kind.meaning

"""Which checks report which kinds of finding, and the text that the lab ships for each of its own kinds."""

from __future__ import annotations

from importlib import resources

from distlab.scenario.model.declarations import DeclaredCheck
from distlab.scenario.model.registry import CHECKS, installed_checks

# A check's own description is that of its key in a scenario, and these two have no key.
_DESCRIPTIONS = {
    "run": (
        "Checks that every job finishes. A job that fails or stalls gets one finding for that, the first of these that "
        "applies: `shared-memory-full`, `unforwarded-variable`, `port-race`, `port-in-use`, `loopback-only`, "
        "`rendezvous-mismatch`, `unreachable`, `missing-on-node`, `left-early`, `rank-failed`, `hang`, `timeout`."
    ),
    "faults": "Checks that each of the scenario's faults took place, and how the job used a preemption's warning.",
}


def all_checks() -> list[DeclaredCheck]:
    return list(installed_checks().by_name.values())


def built_in_checks() -> list[DeclaredCheck]:
    # The registry loads the lab's own checks before those of other packages.
    return all_checks()[: len(CHECKS)]


def built_in_kinds() -> list[str]:
    return list(dict.fromkeys(kind.name for check in built_in_checks() for kind in check.kinds))


def checks_reporting(kind: str, among: list[DeclaredCheck]) -> list[DeclaredCheck]:
    return [check for check in among if any(each.name == kind for each in check.kinds)]


def split_kinds(check: DeclaredCheck) -> tuple[list[str], list[str]]:
    """The kinds that are listed under this check, and those that it shares with a check that comes before it."""
    names = list(dict.fromkeys(kind.name for kind in check.kinds))
    own = [name for name in names if checks_reporting(name, all_checks())[0].name == check.name]
    return own, [name for name in names if name not in own]


def describe(check: DeclaredCheck) -> str:
    return check.description or _DESCRIPTIONS.get(check.name, "")


def own_text(kind: str) -> str:
    """Markdown whose headings are of the fourth level, so that it fits under the kind's own heading in the manual."""
    return (resources.files(__package__) / "kinds" / f"{kind}.md").read_text(encoding="utf-8").strip()

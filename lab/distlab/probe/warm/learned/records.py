"""What is known of the imports that were done ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distlab.probe.warm.learned.changes import Change


@dataclass
class Assumptions:
    """What an import saw, and a rank must see too. Each names the modules that relied on it."""

    variables: dict[tuple[str, str | None], list[str]] = field(default_factory=dict)
    absent_paths: dict[str, list[str]] = field(default_factory=dict)
    missed: dict[str, list[str]] = field(default_factory=dict)
    """Top-level modules that were looked for and not found."""


@dataclass
class Batch:
    """One import of the job's, with all the modules that it loaded, and all that it did to the process."""

    name: str
    modules: dict[str, Any] = field(default_factory=dict)
    """In the order in which their imports ended."""
    packages: set[str] = field(default_factory=set)
    """The top-level ones among them."""
    needs: list[Batch] = field(default_factory=list, repr=False)
    assumptions: Assumptions = field(default_factory=Assumptions)
    changes: list[Change] = field(default_factory=list)
    """To older modules and classes."""
    random_words: int = 0
    """How far it moved the stream of `random` on."""
    borrowed: dict[str, dict[str, tuple[Any, list[tuple[str, str]]]]] = field(default_factory=dict)
    """By module and name, what `from ... import` took: the value, and the modules and names that now hold it."""
    sets: dict[str, str | None] = field(default_factory=dict)
    warning_filters: list[Any] = field(default_factory=list)
    exit_handlers: list[tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    output: dict[int, bytes] = field(default_factory=dict)


def value_of(name: str, variables: Mapping[str, str]) -> str | None:
    """A name that ends in a star stands for all the variables whose names begin so."""
    if name.endswith("*"):
        return repr(sorted((each, variables[each]) for each in variables if each.startswith(name[:-1])))
    return variables.get(name)


def with_dependents(names: Iterable[str], needs: Mapping[str, Iterable[str]]) -> set[str]:
    """These modules, and all that import one of them, however indirectly."""
    users: dict[str, list[str]] = {}
    for user, used in needs.items():
        for name in used:
            users.setdefault(name, []).append(user)
    found, left = set(), list(names)
    while left:
        if (name := left.pop()) not in found:
            found.add(name)
            left += users.get(name, ())
    return found

"""The manual's page about the kinds of finding."""

from __future__ import annotations

from distlab.report.explaining.catalogue import built_in_checks, describe, split_kinds
from distlab.report.explaining.kind_text import HOW_TO_READ_EXAMPLES, text_about
from distlab.scenario.model.registry import installed_checks

_INTRODUCTION = (
    "Each example shows the part of a small `train.py` that matters, unless it names another file. "
    + HOW_TO_READ_EXAMPLES
)


def as_markdown() -> str:
    """The body of the page: a `##` heading for each built-in check, and a `###` heading for each of its kinds."""
    parts = [_INTRODUCTION]
    for check in built_in_checks():
        own, shared = split_kinds(check)
        parts.append(f"## The check `{check.name}`")
        # The scenario reference sums up each check that has a key.
        if not check.has_key:
            parts.append(describe(check))
        if shared:
            links = ", ".join(f"[`{name}`](#{name})" for name in shared)
            parts.append(f"It {'also ' if own else ''}reports {links}, described above.")
        for name in own:
            parts += [f"### {name}", text_about(installed_checks().kinds[name])]
    return "\n\n".join(parts) + "\n"

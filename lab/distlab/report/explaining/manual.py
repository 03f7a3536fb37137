"""The manual's page about the kinds of finding."""

from __future__ import annotations

from distlab.report.explaining.catalogue import built_in_checks, text_of


def as_markdown() -> str:
    """The body of the page: a `##` heading for each built-in check, and a `###` heading for each of its kinds."""
    parts, seen = [], set()
    for check in built_in_checks():
        if check.kinds:
            parts += [f"## The check `{check.name}`", check.description]
        for kind in check.kinds:
            if kind.name not in seen:
                seen.add(kind.name)
                parts += [f"### {kind.name}", text_of(kind)]
    return "\n\n".join(parts) + "\n"

"""All that there is to say about one kind of finding, as Markdown. The command and the manual both show it."""

from __future__ import annotations

import json
import re
import shlex

from distlab.report.explaining.catalogue import built_in_kinds, own_text
from distlab.scenario.model.declarations import FindingKind

HOW_TO_READ_EXAMPLES = (
    "Lines with `-` are the broken code, and lines with `+` are the fix. The command after them runs either form."
)


def text_about(kind: FindingKind) -> str:
    text = own_text(kind.name) if kind.name in built_in_kinds() else _from_another_package(kind)
    return f"{text}\n\n{_accepting_in_a_scenario(kind, text)}"


def _from_another_package(kind: FindingKind) -> str:
    meaning = f"In short: {kind.meaning.rstrip('.')}.\n\n" if kind.meaning else ""
    explanation = kind.explanation.strip() or "It comes from another package, which gives no longer explanation."
    narrower = "one port" if kind.is_about_a_port else "the files that match a pattern, if the finding is about a file"
    return (
        f"{meaning}{explanation}\n\n#### If it is intended\n\n`--accept {shlex.quote(kind.name)}` makes it a note. "
        f"Add `:{'PORT' if kind.is_about_a_port else 'PATTERN'}` to accept only {narrower}."
    )


def _accepting_in_a_scenario(kind: FindingKind, text: str) -> str:
    """Follows from the flag that the text shows, so that the two cannot disagree."""
    shown = re.search(rf"`--accept '?{re.escape(kind.name)}:([^`']+)'?`", text)
    where = ""
    if shown and kind.is_about_a_port and shown[1].isdecimal():
        where = f", port: {shown[1]}"
    elif shown:
        where = f", path: {json.dumps(shown[1])}"
    entry = f"{{kind: {kind.name}{where}, reason: why it is fine}}"
    return f"To accept it in a scenario file:\n\n```yaml\naccept:\n  - {entry}\n```"

"""Terminal colours in what a job prints or raises."""

from __future__ import annotations


def without_colours(text: str) -> str:
    if "\x1b" not in text:
        return text
    # Every Python process of a job loads this module.
    import re

    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)

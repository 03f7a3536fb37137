"""`$NAME` in commands and values."""

from __future__ import annotations


def expand_variables(word: str, variables: dict[str, str]) -> str:
    """Replaces `$NAME` and `${NAME}`. A name that is not set stays, since it may be meant for a shell."""
    if "$" not in word:
        return word
    import re

    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda match: variables.get(match[1] or match[2], match[0]), word)

"""Lines of output that differ only in their numbers."""

from __future__ import annotations

import re

_WORD = re.compile(r"[^\W\d_]{2,}")


def wording_of(line: str) -> str:
    """What "step 3" and "step 20" have in common."""
    return " ".join(_WORD.findall(line[:300]))

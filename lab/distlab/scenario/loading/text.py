"""Turns a file as editors and web pages leave it into the text that its author meant."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from distlab.base.errors import ScenarioError

UNREADABLE = "\ufffd"
"""Stands for bytes that are not UTF-8. They do no harm in a comment, so only values refuse them."""

_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]|\x1a\\s*\\Z")


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise ScenarioError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise ScenarioError(f"{path}: larger than the limit of {limit_bytes // 1024} KiB for a scenario file")
    return tidy(data.decode(_encoding_of(data), errors="replace"))


def tidy(text: str) -> str:
    return _INVISIBLE.sub("", _ODD_SPACES.sub(" ", re.sub("\r*\n|\r", "\n", text)))


def without_layout_tabs(text: str) -> str:
    """Replaces the tabs that can only be layout. Indentation that mixes tabs and spaces is ambiguous."""
    if not re.search(r"^ +[^\s#]", text, re.MULTILINE):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    return re.sub(r"(?m)(?<=[:,-])[ \t]+|(?<![ \t])[ \t]+(?=#|$)", lambda gap: gap[0].replace("\t", " "), text)


def _encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"

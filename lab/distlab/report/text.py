"""Keeps a job's output and names inert on their way to a terminal, a CI log or a page."""

from __future__ import annotations

import re
from urllib.parse import quote

# Controls, lone surrogates, line separators, what XML forbids, and marks that reorder text.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# Colours, and the cursor moves of progress bars. They carry no content, unlike other escapes.
_DECORATION = re.compile(r"\x1b\[(?:[0-9;:]*[mAK]|\?25[hl])")
_GITHUB_COMMANDS = "error|warning|notice|debug|group|endgroup|echo|(?:add|remove|set|save|stop)-"
_GITHUB_COMMAND = re.compile(rf"(?<!\S)::(?={_GITHUB_COMMANDS})", re.IGNORECASE)
# GitHub's older form, Azure's and TeamCity's are obeyed anywhere in a line.
_BRACKET_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)", re.IGNORECASE)


def _spell(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # How Python carries a byte of a name that is not UTF-8.
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode("ascii")


def printable(text: str) -> str:
    """One line, with every character that a terminal would act on spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(_spell, text)


def output_line(line: str, limit: int = 2000) -> str:
    """A line of a job's output without its colours, and a progress bar in its last state."""
    redraws = line.rstrip("\r\n").rsplit("\r", 2)[-2:]
    shown = (_DECORATION.sub("", each[: limit * 4]) for each in reversed(redraws))
    return clip(printable(next((each for each in shown if each.strip()), "")), limit)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: max(limit - 3, 0)] + "..."


def for_log(text: str, encoding: str = "utf-8") -> str:
    """One printable line that no CI runner takes for a command, and that the stream can encode."""
    text = printable(text).expandtabs(4)
    if "::" in text:
        text = _GITHUB_COMMAND.sub(": :", text)
    if "##" in text:
        text = _BRACKET_COMMAND.sub("## ", text)
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)


def link_to(path: str) -> str:
    """A path in the run folder as a link that no browser takes for a scheme or a host."""
    return "./" + quote(path, errors="surrogateescape")

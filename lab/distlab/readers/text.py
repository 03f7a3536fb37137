"""Text and numbers as programs, editors and spreadsheets write them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from distlab.readers.base import File, Unreadable

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WRAPPED = re.compile(r"(?:tensor|array|(?:np|numpy)\.\w+)\(\[?([^],)]+)(?:\]?\)|\]?,.*)?")
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+(?:%s\d*)?"


def read_text(file: File) -> tuple[str, str]:
    """What an earlier run left in a file, and what this run wrote, both with plain line ends."""
    data = Path(file.path).read_bytes()
    old, new = _decode(data[: file.start]), _decode(data[file.start :])
    if not new.strip():
        raise Unreadable("empty", f"{file.name} is empty")
    return old, new


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and len(data) > 3 and data[1] == data[3] == 0 != data[0]:
        encoding = "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        ends_mid_letter = error.end == len(data) and error.reason != "invalid start byte"
        text = data.decode(encoding if ends_mid_letter or encoding != "utf-8" else "cp1252", "replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def plain_number(text: str, decimal: str = ".") -> str:
    """A number in Python's spelling. Raises ValueError if the text is none."""
    text = text.strip().replace("\u2212", "-")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1]
    separator = "[.' \u00a0\u202f]" if decimal == "," else "[,' \u00a0\u202f]"
    if re.fullmatch(_GROUPED % (separator, re.escape(decimal)), text):
        text = re.sub(separator, "", text)
    text = text.replace(decimal, ".")
    float(text)
    return text


def decimal_mark(text: str) -> str | None:
    """The decimal mark that a number shows; "?" for one such as 1,234; None if it has no mark."""
    text = text.strip()
    if not re.fullmatch(r"[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.]?(?:[eE][-+]?\d+)?", text):
        return None
    marks = re.findall("[.,]", text)
    if not marks:
        return None
    if marks.count(marks[-1]) > 1:
        return "." if marks[-1] == "," else ","
    return "?" if re.fullmatch(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}", text) else marks[-1]


def as_number(value: object, place: str) -> float:
    """A JSON value as a number. Writers that cannot spell NaN use null."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        if isinstance(value, str):
            if "," in value and decimal_mark(value) == "?":
                raise Unreadable("unreadable", f"{place} is {value!r}, whose comma may be a decimal mark or not")
            return float(plain_number(value, "," if decimal_mark(value) == "," else "."))
        if value is None or isinstance(value, int | float):
            return float("nan" if value is None else value)
    except (ValueError, OverflowError):
        pass
    if isinstance(value, dict):
        raise Unreadable("unreadable", f"{place} is not a number but has the keys {', '.join(list(value)[:8])}")
    raise Unreadable("unreadable", f"{place} is {repr(value)[:60]}, which is not a number")

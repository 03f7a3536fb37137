"""The `json` source: one JSON document, or several in a row as in JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from distlab.readers.base import File, Query, Sample, Unreadable
from distlab.readers.records import samples_in
from distlab.readers.text import read_text

_SPACE = re.compile(r"\s*")


def read(files: list[File], query: Query) -> Iterator[Sample]:
    lacking = []
    for file in files:
        documents, problem = parse(file)
        if problem and not documents:
            raise problem
        is_lines = len(documents) > 1 or (
            file.path.endswith((".jsonl", ".ndjson")) and not isinstance(documents[0], list)
        )
        try:
            yield from samples_in(documents if is_lines else documents[0], query, file.name)
        except Unreadable as error:
            if problem or error.status != "missing":
                raise problem or error from None
            lacking.append(error)
        if problem:
            raise problem
    # A pattern may well match files that are about something else.
    if len(lacking) == len(files):
        raise lacking[0]


def parse(file: File) -> tuple[list[Any], Unreadable | None]:
    """The whole documents in a file, and what stopped the reading early."""
    old, text = read_text(file)
    documents: list[Any] = []
    decoder, position = json.JSONDecoder(strict=False), 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            return documents, _explain(error, file.name, error.lineno + old.count("\n"))
        except RecursionError:
            return documents, Unreadable("unreadable", f"{file.name} is nested too deeply")
        documents.append(document)
    return documents, None


def _explain(error: json.JSONDecodeError, name: str, line: int) -> Unreadable:
    rest = error.doc[error.pos :].strip().rstrip("\0")
    half_word = any(word.startswith(rest) for word in ("true", "false", "null", "NaN", "Infinity", "-Infinity"))
    if half_word or re.fullmatch(r"[.eE][-+]?|\\?u[0-9a-fA-F]{0,4}", rest) or error.msg.startswith("Unterminated"):
        return Unreadable("cut-short", f"{name} is cut short: it ends in the middle of line {line}")
    near = rest.partition("\n")[0][:30]
    return Unreadable("unreadable", f"{name} is not valid JSON: {error.msg} on line {line}, at {near!r}")

"""Puts pydantic's errors in the words of a scenario file."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError

from distlab.scenario.model.problems import Keys, Problem, brief, unknown

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "dict": "a map of keys and values",
    "model": "a map of keys and values",
}


def first_problem(error: ValidationError, document: object) -> Problem:
    """A union fails once for each of its forms; the form that got furthest is the one that was meant."""
    details: list[Any] = error.errors()
    located = [(_keys_of(detail, document), detail) for detail in details]
    first = located[0][0]
    rivals = [(keys, detail) for keys, detail in located if keys[: len(first)] == first]
    keys, detail = max(rivals, key=lambda rival: (len(rival[0]), not rival[1]["type"].endswith("_type")))
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, ValueError):
        return Problem(str(cause), *keys)
    if detail["type"] == "missing":
        return Problem(f"the key {detail['loc'][-1]!r} is required", *keys)
    if detail["type"] == "literal_error" and len(rivals) == 1:
        choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return Problem(unknown("value", detail["input"], choices), *keys)
    forms = [_expected(rival) for at, rival in rivals if at == keys]
    if None in forms:
        wanted = detail["msg"].replace("Input should be", "expected")
    else:
        wanted = "expected " + " or ".join(dict.fromkeys(filter(None, forms)))
    return Problem(f"{wanted}, not {brief(detail['input'])}", *keys)


def _expected(detail: Any) -> str | None:
    if detail["type"] == "literal_error":
        return str(detail["ctx"]["expected"])
    return _EXPECTED.get(detail["type"].partition("_")[0])


def _keys_of(detail: Any, document: object) -> Keys:
    """The error's place in the document, without the steps that unions and short forms add."""
    cause = detail.get("ctx", {}).get("error")
    keys: list[str | int] = []
    value: Any = document
    for key in detail["loc"]:
        is_item = isinstance(value, list) and isinstance(key, int) and key < len(value)
        if is_item or (isinstance(value, dict) and key in value):
            keys.append(key)
            value = value[key]
    return (*keys, *(cause.keys if isinstance(cause, Problem) else ()))

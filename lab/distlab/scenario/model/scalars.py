"""What an unquoted YAML value means. That depends on its key: `007` is a number only where one can stand."""

from __future__ import annotations

import math
import re

from distlab.scenario.model.problems import Keys

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TEXT_KEYS = frozenset(
    {"project", "shared", "private", "mounts", "hide", "image", "build", "manifest", "command", "pass_env", "until"}
    | {"output", "file", "job", "node", "path", "reason", "rank_zero_only"}
    | {"key", "json", "csv", "tensorboard", "aim", "wandb", "tune", "recorded"}
)


def meaning(text: str, keys: Keys) -> object:
    """The value of unquoted `text` at `keys`."""
    if keys[:1] == ("matrix",) and len(keys) > 1:
        keys = (*str(keys[1]).split("."), *keys[3:])
    names = [key for key in keys if isinstance(key, str) and not key.isdigit()]
    is_argument = names[-1:] == ["command"] and keys[-1] != "command"
    if text in _NULLS and not is_argument:
        return None
    of_job = keys[2] if keys[:1] == ("jobs",) and len(keys) > 2 else None
    if of_job == "options":
        return _SWITCHES.get(text.lower(), untyped_meaning(text))
    if keys[-2:-1] in (("where",), ("context",)):
        return untyped_meaning(text)  # The user's own keys, which may be spelled like ours.
    is_variable = of_job == "env" or (keys[-2:-1] == ("env",) and keys[:-2] != ("jobs",))
    if is_variable or of_job == "after" or (names and names[-1] in _TEXT_KEYS):
        return text
    return untyped_meaning(text)


def as_text(text: str, _: Keys) -> str | None:
    """For a document whose reader knows each key's type."""
    return None if text in _NULLS else text


def untyped_meaning(text: str) -> object:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def as_read(value: object, keys: Keys) -> object:
    """A Python caller's value as a file would give it: a number is text where only text can stand."""
    if isinstance(value, dict):
        return {key: as_read(item, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [as_read(item, (*keys, index)) for index, item in enumerate(value)]
    return meaning(str(value).lower(), keys) if isinstance(value, int | float) else value


def is_always_text(text: str) -> bool:
    """Whether `text` stays text under every key without quotes."""
    return text not in _NULLS and text.lower() not in _SWITCHES and isinstance(untyped_meaning(text), str)

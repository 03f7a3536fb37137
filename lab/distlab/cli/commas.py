"""Questions an option whose one value looks like a list."""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from typing import Any

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.base.paths import absolute

_FOLDERS, _PATTERNS, _NAMES = ("shared", "private", "mount"), ("hide", "rank_zero_only"), ("pass_env", "check", "skip")
# A comma in a pattern's brackets is meant, as is one in a name such as Hydra's `lr=0.1,batch=8`.
_MEANT = re.compile(r"\[[^]/]*\]|=[^/,]*(,[\w.-]+=[^/,]*)+")


def question_names(options: dict[str, Any]) -> None:
    """No variable, check or kind of finding has a comma in its name."""
    for option in (*_NAMES, "env", "condition", "accept"):
        for value in options.get(option, []):
            if re.fullmatch(r"[\w-]+(, ?[\w-]+)+", value):
                raise ScenarioError(_advice(option, value))
    for value in options.get("env", []):
        if re.fullmatch(r"\w+=[^,=]*(,[A-Z][A-Z0-9_]*=[^,=]*)+", value):
            print(f"distlab: {_advice('env', value)} Going on with it as one value", file=sys.stderr)


def question_paths(options: dict[str, Any], project: str) -> None:
    home, made = Caller.now().home, [*options.get("shared", []), *options.get("private", [])]
    for option in (*_FOLDERS, *_PATTERNS):
        for value in options.get(option, []):
            if "," not in _MEANT.sub("", value):
                continue
            with_commas = value[: (value + "/").index("/", value.rindex(","))]
            path = absolute(with_commas, project, home)
            if os.path.lexists(path) or (option in _PATTERNS and glob.glob(path, recursive=True)):
                continue
            if option in _PATTERNS and with_commas in made:
                continue
            otherwise = "write it as [,]" if option in _PATTERNS else "make the folder first"
            raise ScenarioError(f"{_advice(option, value)} If the comma is part of the name, {otherwise}")


def _advice(option: str, value: str) -> str:
    flag = f"--{option.replace('_', '-')}"
    braces = re.fullmatch(r"(.*)\{(.*,.*)\}(.*)", value)
    start, listed, end = braces.groups() if braces else ("", value, "")
    parts = [f"{start}{each.strip()}{end}" for each in listed.split(",") if each.strip()]
    repeated = " ".join(f"{flag} {shlex.quote(each)}" for each in parts)
    return f"{flag} takes one value, and {value!r} has a comma; did you mean {repeated}?"

"""A job's command and variables, as people type them."""

from __future__ import annotations

import re
import shlex
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from distlab.scenario.model.problems import Problem, brief

_SHELL_OPERATORS = ("&&", "||", "|", ">", ">>", "2>&1")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*" """, re.DOTALL | re.VERBOSE)


def is_assignment(word: str) -> bool:
    return bool(re.match(r"[A-Za-z_]\w*=", word, re.ASCII))


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _read_command(given: object) -> object:
    if isinstance(given, str):
        # A shell would drop a backslash at a line's end; shlex would keep the newline as an argument.
        return re.sub(r"(?<=\s)\\\n", "", given)
    return [_as_text(item) for item in given] if isinstance(given, list | tuple) else given


def _require_runnable(command: str | list[str]) -> str | list[str]:
    try:
        argv = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        cause = "a quote that is never closed" if "quotation" in str(error) else "a backslash at its end"
        raise Problem(f"the command has {cause}: {brief(command)}") from None
    if not argv or not argv[0].strip():
        raise Problem("the command is empty")
    if any("\0" in argument for argument in argv):
        raise Problem("a command cannot hold a NUL character")
    if isinstance(command, str):
        if dashed := next((word for word in argv if re.match("[\u2013\u2014]-?[A-Za-z]", word)), None):
            raise Problem(f"{brief(dashed)} starts with a typographic dash; write -- or -")
        unquoted = re.sub(_QUOTED, "x", command).split()
        if operator := next((word for word in unquoted if word in _SHELL_OPERATORS), None):
            raise Problem(f"no shell runs the command, so {operator} would be an argument; use sh -c '...'")
    return command


def _require_variable_name(name: str) -> str:
    if not re.fullmatch(r"[^=\s\0]+", name):
        raise Problem(f"{brief(name.partition('=')[0])} must be a variable's name alone, with no = or space")
    return name


def _read_variables(given: object) -> object:
    if isinstance(given, list) and all(isinstance(entry, str) and "=" in entry for entry in given):
        given = dict(entry.split("=", 1) for entry in given)
    if not isinstance(given, dict):
        return given
    for name, value in given.items():
        _require_variable_name(str(name))
        if isinstance(value, str) and "\0" in value:
            raise Problem("a variable cannot hold a NUL character", name)
    return {name: _as_text(value) for name, value in given.items() if value is not None}


Command = Annotated[str | list[str], BeforeValidator(_read_command), AfterValidator(_require_runnable)]
VariableName = Annotated[str, AfterValidator(_require_variable_name)]
Variables = Annotated[dict[str, str], BeforeValidator(_read_variables)]

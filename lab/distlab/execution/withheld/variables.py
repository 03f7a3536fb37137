"""A variable of the caller's that a failed process wanted."""

from __future__ import annotations

import ast
import itertools
import os
import re
from collections.abc import Collection, Iterator

from distlab.execution.withheld.failure import Failure, Lack
from distlab.execution.withheld.sight import Sight
from distlab.execution.withheld.trail import Trail, answers_at
from distlab.execution.withheld.user_code import Code, read_source, text_of
from distlab.history.batch_scripts import is_python
from distlab.protocol.events import Missed

# What bash, dash and zsh say under `set -u`, and for `${NAME:?}`.
_UNSET_IN_SHELL = re.compile(r"^\S+?:(?: line)? ?\d+: (\w+): ")
_NO_VALUE = re.compile(r"argument (?:\S+/)?(-[\w-]+): (?:expected .*argument|invalid \w+ value: '')")


def lacked_variable(failure: Failure, sight: Sight, withheld: Collection[str], command: list[str]) -> Lack | None:
    name = wanted_variable(failure, sight, withheld, command)
    return Lack(f"the variable {name}", f"pass --pass-env {name}") if name else None


def wanted_variable(failure: Failure, sight: Sight, absent: Collection[str], command: list[str]) -> str | None:
    """The one of these whose absence explains the failure."""
    suspects = itertools.chain(_suspects(failure, sight, absent), _of_a_shell(failure, absent, command))
    return next((each for each in suspects if each in absent), None)


def _suspects(failure: Failure, sight: Sight, withheld: Collection[str]) -> Iterator[str]:
    misses = [each for each in failure.misses("variable") if each.name in withheld]
    code = Code(failure, [each.stack for each in misses])
    # How the job words its own complaint decides nothing.
    own_words = " ".join(ast.unparse(each) for each in code.stops)
    for miss in misses:
        if f"KeyError: {miss.name!r}" in failure.lines or (
            _is_named(failure, miss.name) and miss.name not in own_words
        ):
            yield miss.name
    # `os.path.expandvars` and the lab's own commands leave a name that is not set as it is.
    if failure.lacks_a_file:
        yield from re.findall(r"\$\{?(\w+)", " ".join(failure.named_paths))
    yield from (each.name for each in misses if _follows_from(code, each, sight))


def _is_named(failure: Failure, name: str) -> bool:
    """Libraries add advice such as "set CUDA_LAUNCH_BLOCKING=1" to any error, and "DEBUG" begins many a log line."""
    is_distinct = "_" in name.strip("_") or re.search(r"(?i)\benv(iron\w*)?\b|variable", failure.text)
    return bool(is_distinct and re.search(rf"(?<![\w/.-]){re.escape(name)}(?![\w=/-])", failure.text))


def _follows_from(code: Code, miss: Missed, sight: Sight) -> bool:
    answers = answers_at(code, miss.stack, miss.name)
    trail, failure = Trail(code, answers), code.failure
    if trail.decided_the_stop():
        return True
    # A helper that all look-ups go through may give up itself, in the very call that asked for this one.
    callers = [frame for frame in miss.stack if failure.history.is_user_code(frame[0])][:-1]
    if failure.raised and callers and all(frame in failure.raised.stack for frame in callers):
        if Trail(code, answers_at(code, miss.stack)).decided_the_stop():
            return True
    fallbacks = [each for answer in answers if (each := _fallback(code, answer))]
    if not fallbacks:
        return trail.was_used_as_none()
    if trail.was_used_as_empty() and "" in map(text_of, fallbacks):
        return True
    if not failure.named_paths or not trail.was_used():
        return False
    # The default was a path that is not there. That is the lab's doing if the caller's value leads to one that is.
    default, value = text_of(fallbacks[0]), sight.caller.variables.get(miss.name)
    named = (failure.raised and failure.raised.filename) or failure.named_paths[0]
    if value is None or default is None or default not in named:
        return True
    return os.path.exists(failure.absolute(named.replace(default, value, 1)))


def _fallback(code: Code, answer: ast.AST) -> ast.AST | None:
    """What the job takes in place of None."""
    parent = code.parents.get(answer)
    if isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.Or):
        last = parent.values[-1]
        return last if isinstance(last, ast.Constant) and last.value is not None else None
    given = [*answer.args[1:], *(each.value for each in answer.keywords)] if isinstance(answer, ast.Call) else []
    return next((each for each in given if getattr(each, "value", each) is not None), None)


def _of_a_shell(failure: Failure, withheld: Collection[str], command: list[str]) -> Iterator[str]:
    """A shell's look-ups are not seen. Its own complaint names one, and so does the hole that an empty value left."""
    if failure.lines and (unset := _UNSET_IN_SHELL.match(failure.lines[-1])):
        yield unset[1]
    script = "\n".join(_shell_scripts(failure, command))
    flag = _NO_VALUE.search(failure.text)
    for use in re.finditer(r"""(?:(-[\w-]+)[ =])?"?\$\{?(\w+)(?::?-)?\}?"?(/[\w./-]*)?""", script):
        option, name, rest = use.groups()
        if name not in withheld or re.search(rf"(?m)^\s*(export )?{name}=(?!\"?\$\{{?{name}\b)", script):
            continue
        is_a_hole = rest and len(rest) > 1 and any(path.startswith(rest) for path in failure.named_paths)
        is_tested = not is_python(failure.process) and _is_named(failure, name)
        if is_a_hole or is_tested or (flag and flag[1] == option):
            yield name


def _shell_scripts(failure: Failure, command: list[str]) -> Iterator[str]:
    # A batch script runs as a copy, and is no ancestor of its tasks.
    for word in command[:2]:
        if re.match(r"#!.*sh\b", script := read_source(failure.history.absolute(word))):
            yield script
    for argv in failure.commands:
        if os.path.basename(argv[0]) in ("sh", "bash", "dash", "zsh"):
            first = next((word for word in argv[1:] if not word.startswith("-")), "")
            yield first if "-c" in argv[:3] else read_source(failure.history.absolute(first))

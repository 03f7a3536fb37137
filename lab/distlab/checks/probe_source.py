"""Turns a probe into source that a node can run, although the probe's package is not installed there."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from distlab.history.observations import PackagedProbe, Probe
from distlab.protocol.events import Event, ProcessEvent

_FOR_NODES = ("distlab.probe.", "distlab.protocol.")


def package(probe: Probe) -> PackagedProbe:
    """Raises TypeError, and names the cause, for a function that could not run in a node."""
    code = probe.code
    if probe.is_the_labs:
        return PackagedProbe(module=code.__name__, settings=probe.settings)
    source = inspect.getsource(code) if isinstance(code, ModuleType) else _module_around(code)
    return PackagedProbe(source=source, settings=probe.settings)


def _module_around(function: Any) -> str:
    """A function with those that it calls, each on its own line as before, so that an error's line is right."""
    if not isinstance(function, FunctionType) or not function.__name__.isidentifier() or function.__closure__:
        raise TypeError("a probe is a module, or a function defined with `def` at the top of one")
    functions: list[Any] = [function]
    header = {}
    for each in functions:
        for name in sorted(_names_in(each) & function.__globals__.keys()):
            value = function.__globals__[name]
            inner = inspect.unwrap(value) if callable(value) else None
            is_neighbour = isinstance(inner, FunctionType) and inner.__globals__ is function.__globals__
            if not (is_neighbour and getattr(inner, "__qualname__", None) == name):
                header[name] = _definition(name, value, function.__name__)
                header |= {inner: f"__import__({inner!r})" for inner in _submodules(name, value, each)}
            elif inner not in functions:
                functions.append(inner)
    lines = ["; ".join(["from __future__ import annotations", *header.values()])]
    for own, first in sorted(map(inspect.getsourcelines, functions), key=lambda found: found[1]):
        lines += [""] * (first - 1 - len(lines)) + textwrap.dedent("".join(own)).splitlines()
    return "\n".join([*lines, f"install = {function.__name__}", ""])


def _names_in(function: FunctionType) -> set[str]:
    """Its defaults and decorators are worked out where it is defined, so its code does not name them."""
    (node,) = _tree(function).body
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    outside = [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
    names = {each.id for part in outside for each in ast.walk(part) if isinstance(each, ast.Name)}
    return names | set(_globals_of(function.__code__))


def _tree(function: FunctionType) -> ast.Module:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _submodules(name: str, value: object, function: FunctionType) -> list[str]:
    """`urllib.parse.quote` needs more than `import urllib`."""
    if not isinstance(value, ModuleType):
        return []
    chains = (ast.unparse(each) for each in ast.walk(_tree(function)) if isinstance(each, ast.Attribute))
    inner = (value.__name__ + each.removeprefix(name) for each in chains if each.startswith(f"{name}."))
    return sorted(each for each in inner if each in sys.modules)


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_of(inner)


def _definition(name: str, value: Any, probe: str) -> str:
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    home = getattr(value, "__module__", None) or ""
    is_in_nodes = home == "distlab" or home.startswith(_FOR_NODES) or home.partition(".")[0] in sys.stdlib_module_names
    if is_in_nodes and getattr(sys.modules.get(home), own_name := getattr(value, "__name__", ""), None) is value:
        return f"from {home} import {own_name} as {name}"
    if isinstance(value, type) and issubclass(value, Event):
        base = "ProcessEvent" if issubclass(value, ProcessEvent) else "Event"
        defaults = {field: default for field, default in value.FIELDS.items() if _is_literal(default)}
        body = {"__annotations__": dict.fromkeys(value.FIELDS, "object"), **defaults}
        definition = f"{name} = type(_base)({value.__name__!r}, (_base,), {body!r})"
        return f"from {Event.__module__} import {base} as _base; {definition}"
    if _is_literal(value):
        return f"{name} = {value!r}"
    raise TypeError(
        f"the probe {probe} uses {name}, which cannot be copied to the nodes. It may use modules, constants, events, "
        "the functions of its own file, and names from distlab and the standard library; import the rest inside it"
    )


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False

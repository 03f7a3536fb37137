"""The user's code around a failure: where it puts values, and the statement at which it stopped."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator
from functools import cached_property

from distlab.execution.withheld.failure import Failure
from distlab.protocol.events import Frame, Stack

_LARGEST_SOURCE = 1 << 20
_EXITS = ("exit", "_exit", "quit", "error", "SystemExit")

Function = ast.FunctionDef | ast.AsyncFunctionDef
Place = tuple[Function | None, str]
"""A function and one of its own names. Globals, attributes, keys and functions are known by their names alone."""


def read_source(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_SOURCE:
            return ""
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


class Code:
    """The user's files that a failure and some look-ups passed through."""

    def __init__(self, failure: Failure, stacks: list[Stack]) -> None:
        self.failure = failure
        self._trees: dict[str, ast.Module] = {}
        frames = [frame for stack in [*stacks, failure.raised.stack if failure.raised else []] for frame in stack]
        scripts = [word for word in failure.process.argv[1:] if word.endswith(".py")][:1]
        for file in {*(frame[0] for frame in frames), *scripts}:
            self._parse(file)
        self.nodes = [node for tree in self._trees.values() for node in ast.walk(tree)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._own_names: dict[Function, set[str]] = {}
        self.functions: dict[str, list[Function]] = {}
        for node in self.nodes:
            if isinstance(node, Function):
                name = getattr(self.parents[node], "name", "") if node.name == "__init__" else node.name
                self.functions.setdefault(name, []).append(node)

    def _parse(self, file: str) -> None:
        history, argv = self.failure.history, self.failure.process.argv
        if (path := history.absolute(file)) in self._trees:
            return
        if file == "<string>" and "-c" in argv[:-1]:
            source = argv[argv.index("-c") + 1]
        else:
            source = read_source(path) if history.is_user_code(file) else ""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if source:
                    self._trees[path] = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return

    def at(self, frame: Frame) -> list[ast.AST]:
        """The expressions and statements that begin on a frame's line, or else those that span it."""
        tree = self._trees.get(self.failure.history.absolute(frame[0]))
        nodes = [each for each in ast.walk(tree) if isinstance(each, ast.expr | ast.stmt)] if tree else []
        here: list[ast.AST] = [each for each in nodes if each.lineno == frame[1]]
        calls = [each for each in nodes if isinstance(each, ast.Call) and each.lineno < frame[1]]
        # Python gives a method's call the line of the method's name.
        return here + [each for each in calls if each.func.end_lineno == frame[1]]

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self.parents.get(node):
            yield (node := parent)

    def function_of(self, node: ast.AST) -> Function | None:
        return next((each for each in self.above(node) if isinstance(each, Function)), None)

    def place(self, node: ast.AST) -> Place | None:
        if isinstance(node, ast.Name):
            owners = (each for each in self.above(node) if isinstance(each, Function))
            return next((each for each in owners if node.id in self._names_in(each)), None), node.id
        if isinstance(node, ast.Attribute):
            return None, node.attr
        key = text_of(node.slice) if isinstance(node, ast.Subscript) else None
        return (None, key) if key else None

    def _names_in(self, function: Function) -> set[str]:
        if function not in self._own_names:
            nodes = list(ast.walk(function))
            names = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
            names |= {each.arg for each in nodes if isinstance(each, ast.arg)}
            shared = {name for each in nodes if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
            self._own_names[function] = names - shared
        return self._own_names[function]

    @cached_property
    def flows(self) -> list[tuple[ast.AST, Place]]:
        """Each value, with a place where it is put."""
        return [(value, place) for node in self.nodes for value, place in self._flows_at(node) if value and place]

    def _flows_at(self, node: ast.AST) -> Iterator[tuple[ast.AST | None, Place | None]]:
        match node:
            case ast.Assign():
                for target in node.targets:
                    yield from self._assigned(target, node.value)
            case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
                yield from self._assigned(node.target, node.value)
            case ast.Return() if function := self.function_of(node):
                yield node.value, (None, function.name)
            case ast.Dict():
                for key, value in zip(node.keys, node.values, strict=True):
                    yield value, (None, text_of(key) or "")
            case ast.FunctionDef():
                given = node.args
                pairs = zip(given.args[::-1], given.defaults[::-1], strict=False)
                for parameter, default in [*pairs, *zip(given.kwonlyargs, given.kw_defaults, strict=True)]:
                    yield default, (node, parameter.arg)
            case ast.Call():
                yield from self._arguments(node)

    def _assigned(self, target: ast.AST, value: ast.AST | None) -> Iterator[tuple[ast.AST | None, Place | None]]:
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for part, own in zip(target.elts, values, strict=False):
                yield from self._assigned(part, own)
        else:
            yield value, self.place(target)

    def _arguments(self, call: ast.Call) -> Iterator[tuple[ast.AST, Place]]:
        keywords = {each.arg: each.value for each in call.keywords if each.arg}
        functions = self.functions.get(called(call), [])
        for function in functions:
            names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
            for name, value in [*zip(names, call.args, strict=False), *keywords.items()]:
                yield value, (function, name)
        if called(call) == "add_argument" and "default" in keywords:
            for flag in filter(None, map(text_of, [*call.args, keywords.get("dest")])):
                yield keywords["default"], (None, flag.lstrip("-").replace("-", "_"))
        elif not functions:
            yield from ((value, (None, name)) for name, value in keywords.items())

    @cached_property
    def failing(self) -> list[ast.AST]:
        """The user's innermost line in the traceback."""
        stack = self.failure.raised.stack if self.failure.raised else []
        return next(filter(None, map(self.at, reversed(stack))), [])

    @cached_property
    def stops(self) -> list[ast.AST]:
        """The `raise`, `assert` or exit at which the job gave up, if it did so itself."""
        raising = [each for each in self.failing if isinstance(each, ast.Raise | ast.Assert)]
        if raising or not self.failure.has_exited:
            return [*raising]
        exits = [each for each in self.nodes if isinstance(each, ast.Call) and called(each) in _EXITS]
        # An exit leaves no stack. It is known by what is printed with it, or by being the only one with its status.
        said = [each for each in exits if any(text in self.failure.text for text in self._texts_near(each))]
        status = self.failure.status
        alike = [each for each in exits if [getattr(value, "value", None) for value in each.args] == [status]]
        silent = alike if len(alike) == 1 and not any(self._texts_near(alike[0])) else []
        return [*(said or silent)]

    def _texts_near(self, call: ast.Call) -> Iterator[str]:
        statement = next(each for each in self.above(call) if isinstance(each, ast.stmt))
        for node in (inner for each in [*self.before(statement)[-1:], statement] for inner in ast.walk(each)):
            if not isinstance(self.parents[statement], ast.If) and statement not in self.above(node):
                continue
            yield from (line.strip() for line in (text_of(node) or "").splitlines() if len(line.strip()) > 3)

    def before(self, statement: ast.AST) -> list[ast.stmt]:
        """The earlier statements of its block."""
        blocks = (getattr(self.parents[statement], name, None) for name in ("body", "orelse", "finalbody"))
        return next((each[: each.index(statement)] for each in blocks if each and statement in each), [])

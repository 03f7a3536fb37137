"""Finds the statements at which a job gives up because it was told that there is no GPU.

Whether a job failed for want of a GPU must not depend on how it words its error. So the answer is followed through
the job's own conditions, to the `raise`, `assert` or exit that it decides. It is not followed through arithmetic:
`batch < 2 * max(gpus, 1)` is a test of the batch.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from functools import cache

from distlab.protocol.events import Stack, Stop

_EXITS = ("exit", "_exit", "quit", "abort")
_CONVERSIONS = ("bool", "int", "str", "device")
_DEVICES = ("cuda", "cpu", "gpu")
_SHORTEST_TEXT = 4

Scope = ast.AST


def find_stops(question: str, jobs_frames: Stack) -> list[Stop] | None:
    """`question` is the name of the function that the innermost frame called. None if there is no source to read."""
    trees = {file: tree for file, _, _ in jobs_frames if (tree := _parse(file))}
    if not jobs_frames or jobs_frames[-1][0] not in trees:
        return None
    file, line, _ = jobs_frames[-1]
    answer = _Answer(trees[file], line, question)
    while answer.spreads_in(list(trees.values())):
        pass
    return [[file, *stop] for file, tree in trees.items() for stop in answer.stops_in(tree)]


@cache
def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except (SyntaxError, ValueError):
        return None


class _Answer:
    """The calls, names and attributes that hold the answer, or something that depends on nothing else."""

    def __init__(self, tree: ast.Module, line: int, question: str) -> None:
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _last_name(node.func) == question)
        self._calls = {call for call in calls if call.lineno <= line <= (call.end_lineno or line)}
        self._variables: set[tuple[Scope, str]] = set()
        self._attributes: set[str] = set()
        self._functions: set[str] = set()

    def spreads_in(self, trees: list[ast.Module]) -> bool:
        """Follows the answer through one more round of assignments and returns. False if it got no further."""
        known = len(self._variables) + len(self._attributes) + len(self._functions)
        for statement, scopes in (found for tree in trees for found in _statements(tree)):
            if isinstance(statement, ast.If) and self._holds(statement.test, scopes):
                for inner in (each for branch in _branches(statement) for each in branch):
                    if _is_constant(getattr(inner, "value", None)):
                        self._take(inner, scopes[-1])
            elif self._holds(getattr(statement, "value", None), scopes):
                self._take(statement, scopes[-1])
        return len(self._variables) + len(self._attributes) + len(self._functions) > known

    def _take(self, statement: ast.stmt, scope: Scope) -> None:
        if isinstance(statement, ast.Return):
            self._functions.add(getattr(scope, "name", ""))
        targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
        for target in targets:
            if isinstance(target, ast.Name):
                self._variables.add((scope, target.id))
            elif isinstance(target, ast.Attribute):
                self._attributes.add(target.attr)

    def _holds(self, node: ast.AST | None, scopes: tuple[Scope, ...]) -> bool:
        match node:
            case ast.Call() if node in self._calls or _last_name(node.func) in self._functions:
                return True
            case ast.Call() if _last_name(node.func) in _CONVERSIONS:
                parts: list[ast.expr] = node.args[:1]
            case ast.Name():
                return any((scope, node.id) in self._variables for scope in scopes)
            case ast.Attribute():
                return node.attr in self._attributes or (node.attr == "type" and self._holds(node.value, scopes))
            case ast.Compare():
                parts = [node.left, *node.comparators]
                if any(not text.startswith(_DEVICES) for part in parts for text in _texts(part, shortest=0)):
                    return False
            case ast.BoolOp():
                parts = node.values
            case ast.IfExp():
                parts = [node.test, node.body, node.orelse]
            case ast.UnaryOp():
                parts = [node.operand]
            case ast.NamedExpr():
                parts = [node.value]
            case _:
                return False
        return any(self._holds(part, scopes) for part in parts)

    def stops_in(self, tree: ast.Module) -> Iterator[tuple[int, int | None, list[str] | None]]:
        for statement, scopes in _statements(tree):
            if isinstance(statement, ast.Assert) and self._holds(statement.test, scopes):
                yield statement.lineno, statement.end_lineno, None
            elif isinstance(statement, ast.If) and self._holds(statement.test, scopes):
                for branch in _branches(statement):
                    last = branch[-1]
                    if _is_exit(last):
                        yield last.lineno, last.end_lineno, _texts(last) or _texts(branch[-2:][0])
                    elif isinstance(last, ast.Raise) or (isinstance(last, ast.Assert) and _is_constant(last.test)):
                        yield last.lineno, last.end_lineno, None


def _statements(node: ast.AST, scopes: tuple[Scope, ...] = ()) -> Iterator[tuple[ast.stmt, tuple[Scope, ...]]]:
    if isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef):
        scopes = (*scopes, node)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, scopes
        if not isinstance(child, ast.expr):
            yield from _statements(child, scopes)


def _branches(choice: ast.If) -> Iterator[list[ast.stmt]]:
    """With those of each `elif`, and of an `if` that is all that a branch holds."""
    for branch in filter(None, (choice.body, choice.orelse)):
        if len(branch) == 1 and isinstance(branch[0], ast.If):
            yield from _branches(branch[0])
        else:
            yield branch


def _is_exit(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return _last_name(function) in _EXITS or ast.unparse(function).endswith("parser.error")
        case ast.Raise(exc=ast.Call(func=kind) | kind) if kind is not None:
            return _last_name(kind) == "SystemExit"
        case ast.Return(value=ast.Constant(value=status)):
            return type(status) is int and status != 0
    return False


def _is_constant(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Call) and _last_name(node.func) == "device":
        return True
    return isinstance(node, ast.Constant)


def _last_name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _texts(node: ast.AST, shortest: int = _SHORTEST_TEXT) -> list[str]:
    """The longest piece of fixed text in a statement, if it has one."""
    values = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))
    pieces = [piece.strip() for value in values for piece in re.split(r"\n|%\S|\{.*?\}", value)]
    return [piece for piece in [max(pieces, key=len)] if len(piece) >= shortest] if pieces else []

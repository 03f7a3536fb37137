"""Finds the statements at which a job gives up because it was told that there is no GPU.

Whether a job failed for want of a GPU must not depend on how it words its error. So the answer is followed through
the job's own conditions, to the `raise`, `assert` or exit that it decides. It is not followed through arithmetic:
`batch < 2 * max(gpus, 1)` is a test of the batch.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from distlab.protocol.events import Stack, Stop

_EXITS = ("exit", "_exit", "quit", "abort")
_CONVERSIONS = ("bool", "int", "str", "device", "min", "len", "list", "range", "tuple")
_ONLY_SAYS = ("print", "log", "debug", "info", "warn", "warning", "error", "critical", "write", "echo", "format")
# Where the answer goes to choose a device, and decides nothing else.
_PLACES = ("to", "cuda", "device", "device_type", "device_ids", "map_location", "pin_memory", "backend", "enabled")
_DEVICES = ("cuda", "cpu", "gpu")
_SHORTEST_TEXT = 4

Scope = ast.AST


class Stops(NamedTuple):
    known: list[Stop]
    may_be_more: bool
    """The answer went where it is not followed, such as into a dict or another function."""


def find_stops(question: str, jobs_frames: Stack) -> Stops:
    """`question` is the name of the function that the innermost frame called."""
    trees = {file: tree for file, _, _ in jobs_frames if (tree := _parse(file))}
    if not jobs_frames or jobs_frames[-1][0] not in trees:
        return Stops([], may_be_more=True)
    file, line, _ = jobs_frames[-1]
    answer = _Answer(trees[file], line, question)
    while answer.spreads_in(list(trees.values())):
        pass
    known = [[file, *stop] for file, tree in trees.items() for stop in answer.stops_in(tree)]
    return Stops(known, any(map(answer.escapes_in, trees.values())))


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
                        self._take(inner, scopes, lambda _: True)
            elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return):
                self._take(statement, scopes, partial(self._holds, scopes=scopes))
        return len(self._variables) + len(self._attributes) + len(self._functions) > known

    def _take(self, statement: ast.stmt, scopes: tuple[Scope, ...], holds: Callable[[ast.expr | None], bool]) -> None:
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.Return) and holds(value):
            self._functions.add(getattr(scopes[-1], "name", ""))
        targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
        for target, part in (pair for each in targets for pair in _assignments(each, value)):
            if isinstance(target, ast.Name) and holds(part):
                self._variables.add((scopes[-1], target.id))
            elif isinstance(target, ast.Attribute) and holds(part):
                self._attributes.add(ast.unparse(target))

    def _holds(self, node: ast.AST | None, scopes: tuple[Scope, ...]) -> bool:
        match node:
            case ast.Call() if node in self._calls or _last_name(node.func) in self._functions:
                return True
            case ast.Call() if _last_name(node.func) in _CONVERSIONS:
                parts: list[ast.expr] = node.args if _last_name(node.func) == "min" else node.args[:1]
            case ast.Name():
                return any((scope, node.id) in self._variables for scope in scopes)
            case ast.Attribute():
                is_known = ast.unparse(node) in self._attributes
                return is_known or (node.attr == "type" and self._holds(node.value, scopes))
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

    def escapes_in(self, tree: ast.Module) -> bool:
        if not self._calls:
            return True  # The job asked under another name, or the source is not what ran.
        for statement, scopes in _statements(tree):
            holds = partial(self._holds, scopes=scopes)
            if isinstance(statement, ast.If) and holds(statement.test):
                # Such as `die("needs a GPU")`, which may never return.
                if any(_hands_on_a_text(branch[-1]) for branch in _branches(statement)):
                    return True
            if isinstance(statement, ast.Assign) and holds(statement.value):
                if any(isinstance(target, ast.Subscript) for target in statement.targets):
                    return True
            expressions = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr))
            if any(holds(part) for each in expressions for node in ast.walk(each) for part in _handed_on(node)):
                return True
        return False


def _handed_on(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Dict):
        return node.values
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if not isinstance(node, ast.Call) or ast.unparse(node.func).startswith("torch."):
        return []
    if _last_name(node.func) in (*_CONVERSIONS, *_ONLY_SAYS, *_PLACES):
        return []
    return [*node.args, *(each.value for each in node.keywords if each.arg not in _PLACES)]


def _hands_on_a_text(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr | ast.Return) else None
    is_unknown = isinstance(call, ast.Call) and _last_name(call.func) not in _ONLY_SAYS and not _is_exit(statement)
    return is_unknown and bool(_texts(statement))


def _assignments(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _assignments(*pair)
    else:
        yield target, value


def _statements(node: ast.AST, scopes: tuple[Scope, ...] = ()) -> Iterator[tuple[ast.stmt, tuple[Scope, ...]]]:
    if isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef):
        scopes = (*scopes, node)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, scopes
        if not isinstance(child, ast.expr):
            yield from _statements(child, scopes)


def _branches(choice: ast.If) -> Iterator[list[ast.stmt]]:
    """Its own, and the `else` that ends its chain. What an `elif` does is decided by that one's test."""
    yield choice.body
    rest = choice.orelse
    while len(rest) == 1 and isinstance(rest[0], ast.If):
        rest = rest[0].orelse
    if rest:
        yield rest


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

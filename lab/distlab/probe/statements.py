"""Where a line stands among the statements of its file: what decides that it is reached, and what surrounds it.

This is loaded only once a process fails or waits. It answers None or False for code that has no source file.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator

from distlab.protocol.events import Lines, Stack
from distlab.protocol.stacks import is_library

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@functools.lru_cache(maxsize=16)
def _parse(file: str) -> ast.Module | None:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.excepthandler) and node.lineno <= line <= (node.end_lineno or 0)


def _inner_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield from child.body if isinstance(child, ast.match_case) else [child]


@functools.lru_cache(maxsize=256)
def _around(file: str, line: int) -> list[ast.AST]:
    """The line's function or module, and then each statement that holds the line, outermost first."""
    path: list[ast.AST] = []
    node: ast.AST | None = _parse(file)
    while node is not None:
        path = [node] if isinstance(node, _SCOPES) else [*path, node]
        node = next((each for each in _inner_statements(node) if _holds(each, line)), None)
    return path


def _can_leave(node: ast.AST, is_in_inner_loop: bool = False) -> bool:
    """Whether a statement can skip those after it."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not is_in_inner_loop):
        return True
    is_in_inner_loop = is_in_inner_loop or isinstance(node, _LOOPS)
    return not isinstance(node, _SCOPES) and any(_can_leave(x, is_in_inner_loop) for x in ast.iter_child_nodes(node))


def _variables(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    named = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in named if isinstance(each.ctx, use)}


def _assignments(node: ast.AST, names: set[str]) -> Iterator[ast.AST]:
    """The statements that set one of the names. A `try` that does so counts whole, since it may set a flag."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Try):
            if names & _variables(child, ast.Store):
                yield child
        elif not isinstance(child, _SCOPES):
            yield from _assignments(child, names)


def _deciding(path: list[ast.AST], line: int) -> list[ast.AST]:
    tests: list[ast.AST] = [each.test for each in path if isinstance(each, ast.If | ast.While | ast.Assert)]
    others: list[ast.AST] = []
    for outer, inner in itertools.pairwise(path):
        if (isinstance(outer, ast.Try) and inner in outer.handlers) or (
            isinstance(outer, _LOOPS) and inner in outer.orelse
        ):
            others += outer.body
        for block in (getattr(outer, name, []) for name in ("body", "orelse")):
            if inner in block:
                others += [each for each in block[: block.index(inner)] if _can_leave(each)]
    tests += [each.test for each in others if isinstance(each, ast.If)]
    names = {name for test in tests for name in _variables(test, ast.Load)}
    # A `try` around the whole of a program sets every name.
    setters = [each for each in _assignments(path[0], names) if not _holds(each, line)]
    setters += [each for outer in path if isinstance(outer, ast.Try) for each in _assignments(outer, names)]
    return [*tests, *others, *(each for each in setters if not _holds(each, line))]


def deciding_lines(stack: Stack) -> list[Lines] | None:
    """The lines that decide whether the innermost statement is reached, or the call of a helper that always stops."""
    for file, line, _ in reversed(stack):
        if is_library(file):
            break
        if not (path := _around(file, line)):
            return None
        if nodes := _deciding(path, line):
            spans = {(each.lineno, each.end_lineno) for each in nodes if isinstance(each, ast.stmt | ast.expr)}
            return [[file, first, last] for first, last in sorted(spans)]
    return []


def has_handler(file: str, line: int) -> bool:
    """Whether the line is in the body of a `try` that has an `except`."""
    path = _around(file, line)
    pairs = itertools.pairwise(path)
    return any(isinstance(outer, ast.Try) and outer.handlers and inner in outer.body for outer, inner in pairs)


def open_loop(file: str, line: int) -> ast.AST | None:
    """The loop around a line that runs for ever or until a flag changes, and not up to a count or a deadline."""
    return next(filter(_is_open, _around(file, line)), None)


def _is_open(node: ast.AST) -> bool:
    if isinstance(node, ast.For):
        return isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] in ("count", "cycle")
    orderings = ast.Lt | ast.LtE | ast.Gt | ast.GtE
    return isinstance(node, ast.While) and not any(isinstance(each, orderings) for each in ast.walk(node.test))


def has_way_out(loop: ast.AST) -> bool:
    return any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(loop))

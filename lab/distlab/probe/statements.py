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
def around(file: str, line: int) -> list[ast.AST]:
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
    """Such as `ok` and `self.data`. A test of `model.size` is none of `model`."""
    if isinstance(node, ast.Name | ast.Attribute):
        return {ast.unparse(node)} if isinstance(node.ctx, use) else set()
    return {name for child in ast.iter_child_nodes(node) for name in _variables(child, use)}


def _assignments(node: ast.AST, names: set[str]) -> Iterator[ast.AST]:
    """The statements that set one of the names. A `try` that does so counts whole, since it may set a flag."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Try):
            if names & _variables(child, ast.Store):
                yield child
        elif not isinstance(child, _SCOPES):
            yield from _assignments(child, names)


def deciding(path: list[ast.AST], line: int, tested: set[str]) -> tuple[list[ast.AST], set[str]]:
    """The parts of one function that decide whether a line is reached, and the variables that they test."""
    tests: list[ast.AST] = [each.test for each in path if isinstance(each, ast.If | ast.While | ast.Assert)]
    others: list[ast.AST] = []
    for outer, inner in itertools.pairwise(path):
        if isinstance(outer, (ast.Try, *_LOOPS)) and inner in getattr(outer, "handlers", outer.orelse):
            others += outer.body
        for block in (getattr(outer, name, []) for name in ("body", "orelse")):
            if inner in block:
                others += [each for each in block[: block.index(inner)] if _can_leave(each)]
    tests += [each.test for each in others if isinstance(each, ast.If)]
    names = tested.union(*(_variables(test, ast.Load) for test in tests))
    # A `try` around the line itself may hold the whole program, so its statements count one by one.
    blocks = [path[0], *(each for each in path if isinstance(each, ast.Try))]
    setters = [each for block in blocks for each in _assignments(block, names) if not _holds(each, line)]
    return [*tests, *others, *setters], names


def _arguments(statement: ast.AST, function: ast.AST, names: set[str]) -> list[ast.expr]:
    """What a statement passes to those of a function's parameters that have one of the names."""
    if not isinstance(function, ast.FunctionDef):
        return []
    parameters = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
    passed: list[tuple[str | None, ast.expr]] = []
    for call in ast.walk(statement):
        if isinstance(call, ast.Call) and called(call) == function.name:
            passed += [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
    return [value for name, value in passed if name in names]


def deciding_lines(stack: Stack) -> list[Lines] | None:
    """The lines that decide whether the innermost statement is reached.

    They are in a caller too, if a helper always stops, or stops on what it was passed.
    """
    spans: set[tuple[str, int, int]] = set()
    callee: ast.AST | None = None
    names: set[str] = set()
    for file, line, _ in itertools.takewhile(lambda frame: not is_library(frame[0]), reversed(stack)):
        if not (path := around(file, line)):
            if not spans:
                return None
            break
        arguments = _arguments(path[-1], callee, names) if callee else []
        if spans and not arguments:
            break
        nodes, names = deciding(path, line, {name for each in arguments for name in _variables(each, ast.Load)})
        places = (each for each in (*nodes, *arguments) if isinstance(each, ast.stmt | ast.expr))
        spans |= {(file, each.lineno, each.end_lineno or each.lineno) for each in places}
        callee = path[0]
    return [list(span) for span in sorted(spans)]


def has_handler(file: str, line: int) -> bool:
    """Whether the line is in the body of a `try` that has an `except`."""
    path = around(file, line)
    pairs = itertools.pairwise(path)
    return any(isinstance(outer, ast.Try) and outer.handlers and inner in outer.body for outer, inner in pairs)


def is_in_open_loop(file: str, line: int) -> bool:
    """Whether a loop around the line has no work to finish: it runs for ever, or until another thread sets a flag."""
    return any(_is_open(each) for each in around(file, line) if isinstance(each, ast.For | ast.While))


def _is_open(loop: ast.For | ast.While) -> bool:
    inside = [each for statement in loop.body for each in ast.walk(statement)]
    calls = [each for each in inside if isinstance(each, ast.Call)]
    # A worker's loop has an item in hand whenever it is not in its queue.
    if any(called(each) == "get" and not each.args for each in calls):
        return False
    changed = _variables(loop, ast.Store) | {ast.unparse(each.func).rpartition(".")[0] for each in calls}

    def is_a_flag(test: ast.expr) -> bool:
        test = test.operand if isinstance(test, ast.UnaryOp) else test
        is_set_elsewhere = isinstance(test, ast.Name | ast.Attribute) and ast.unparse(test) not in changed
        return is_set_elsewhere or isinstance(test, ast.Constant) or called(test) in ("is_set", "wait", "is_alive")

    on_a_flag = [last for each in inside if isinstance(each, ast.If) and is_a_flag(each.test) for last in each.body]
    if any(isinstance(each, ast.Break | ast.Return) and each not in on_a_flag for each in inside):
        return False
    return is_a_flag(loop.test) if isinstance(loop, ast.While) else called(loop.iter) in ("count", "cycle")


def written_pause_s(file: str, line: int) -> float:
    """The seconds of a statement such as `time.sleep(3600)`, or 0 for any other."""
    for statement in around(file, line)[-1:]:
        match statement:
            case ast.Expr(ast.Call(args=[ast.Constant(int(seconds) | float(seconds))]) as call):
                return seconds if called(call) in ("sleep", "wait") else 0
    return 0


def sleeps(file: str, line: int) -> bool:
    """Whether all that the line's statement calls is `sleep`."""
    calls = {called(each) for statement in around(file, line)[-1:] for each in ast.walk(statement)}
    return calls - {None} == {"sleep"}


def called(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None

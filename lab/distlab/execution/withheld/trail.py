"""Follows the answer to a look-up through the user's code, to the statement at which the job failed.

A job asks for many things that it can do without. So the answer is followed only where it stays itself: through
names, arguments, returns, and the making of strings, numbers and paths. What is computed from it, such as a loss, is
off the trail.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from distlab.execution.withheld.user_code import Code, Place, called, text_of
from distlab.protocol.events import Stack

_MOST_STEPS = 12
_PASSING_ON = """
    str int float bool len list tuple set sorted iter next max min any all isinstance format join Path PurePath open
    abspath realpath normpath expanduser expandvars dirname fspath exists isdir isfile listdir glob iglob field Field
    split run Popen popen system call getoutput getstatusoutput check_output
"""
_PASSES_ON = frozenset(_PASSING_ON.split())
_LOOKS_UP = re.compile(r"get|which|exists|is_?(dir|file)|glob|listdir|iterdir|scandir|walk|expandvars")


class Trail:
    def __init__(self, code: Code, answers: list[ast.AST]) -> None:
        self._code = code
        self._answers = set(answers)
        self._places: set[Place] = set()
        for _ in range(_MOST_STEPS if answers else 0):
            reached = {place for value, place in code.flows if place not in self._places and self._carries(value)}
            if not reached:
                break
            self._places |= reached

    def _carries(self, node: ast.AST | None) -> bool:
        if node is None or node in self._answers or self._code.place(node) in self._places:
            return node is not None
        match node:
            case ast.Call():
                key = text_of(node.args[0]) if node.args and called(node) == "get" else None
                parts = [node.func, *node.args] if called(node) in _PASSES_ON else [node.func]
                parts += [each.value for each in node.keywords if called(node) in ("field", "Field")]
                return (key is not None and (None, key) in self._places) or any(map(self._carries, parts))
            case ast.Dict():
                return False
            case ast.ListComp() | ast.GeneratorExp():
                return any(self._carries(part) for each in node.generators for part in (each.iter, *each.ifs))
        return any(map(self._carries, ast.iter_child_nodes(node)))

    def decided_the_stop(self) -> bool:
        """Whether the job gave up because of a test of the answer."""
        return any(self._carries(test) for stop in self._code.stops for test in self._tests_before(stop))

    def _tests_before(self, stop: ast.AST) -> Iterator[ast.AST]:
        if isinstance(stop, ast.Assert):
            yield stop.test
            return
        statement = next(each for each in (stop, *self._code.above(stop)) if isinstance(each, ast.stmt))
        if isinstance(parent := self._code.parents[statement], ast.If):
            yield parent.test
        elif isinstance(parent, ast.ExceptHandler) and isinstance(attempt := self._code.parents[parent], ast.Try):
            if len(attempt.body) == 1 and (value := getattr(attempt.body[0], "value", None)):
                yield value
        else:
            for earlier in self._code.before(statement)[-1:]:
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return):
                    yield earlier.test

    def was_used(self) -> bool:
        """Whether the line that failed used the answer."""
        used = (each for each in self._code.failing if isinstance(each, ast.expr))
        parts = (part for each in used for part in ast.walk(each) if isinstance(part, ast.expr))
        return any(self._carries(part) for part in parts if not isinstance(getattr(part, "ctx", None), ast.Store))

    def was_used_as_none(self) -> bool:
        """Whether the error is about a None, and the answer is what can have been it."""
        failure = self._code.failure
        if not failure.raised or not re.search(r"\bNone(Type)?\b", failure.raised.message):
            return False
        operands = [each for node in self._code.failing for each in _operands(node, failure.raised.message)]
        return any(map(self._carries, operands)) if operands else self.was_used()

    def was_used_as_empty(self) -> bool:
        """Whether the error is Python's own for taking something from an empty answer."""
        raised = self._code.failure.raised
        if raised is None or not self._code.at(raised.stack[-1] if raised.stack else ["", 0]):
            return False
        if raised.type == "IndexError":
            return any(self._carries(each.value) for each in self._code.failing if isinstance(each, ast.Subscript))
        is_empty = raised.type in ("StopIteration", "ZeroDivisionError") or re.search(
            r"(is an empty sequence|argument is empty|: ''|got 0\))$", raised.message
        )
        return bool(is_empty) and self.was_used()


def _operands(node: ast.AST, message: str) -> list[ast.expr]:
    """What was None, if this is the operation that Python's message is about."""
    match node:
        case ast.Attribute() if f"'NoneType' object has no attribute '{node.attr}'" in message:
            return [node.value]
        case ast.Subscript() if "'NoneType' object is not subscriptable" in message:
            return [node.value]
        case ast.Call() if "'NoneType' object is not callable" in message:
            return [node.func]
        case ast.Call() if message.startswith(f"{called(node)}() argument"):
            return node.args
        case ast.BinOp() if re.match("unsupported operand|can only concatenate", message):
            return [node.left, node.right]
        case ast.Compare() if "not supported between instances" in message:
            return [node.left, *node.comparators]
    return []


def answers_at(code: Code, stack: Stack, name: str | None = None) -> list[ast.AST]:
    """The user's expressions that made a look-up: the innermost that spell its name, or else the innermost calls."""
    lines = [each for each in map(code.at, reversed(stack)) if each]
    for nodes in lines if name else []:
        spelling = [each for each in nodes if name in map(text_of, ast.iter_child_nodes(each))]
        if spelling:
            return spelling
    # A library that looks something up on its own does not hand the answer to its caller.
    own = next((frame for frame in reversed(stack) if not _is_standard(frame[0])), None)
    calls = [each for each in code.at(own) if isinstance(each, ast.Call | ast.Compare)] if own else []
    return [each for each in calls if _can_look_up(each)]


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or bool(re.search(r"/python3[\d.]*/(?!.*-packages/)", file))


def _can_look_up(node: ast.Call | ast.Compare) -> bool:
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], ast.In | ast.NotIn)
    return bool(_LOOKS_UP.search(called(node)))

"""NCCL refuses a tensor on the CPU. Here all tensors are there, so the job's source must leave no doubt.

That is so where a call's tensor is a variable that its function only ever makes on the CPU, and never moves.
"""

from __future__ import annotations

import ast
import functools
import sys
from types import FrameType

from distlab.probe import statements
from distlab.probe.gpus.devices import node
from distlab.protocol.stacks import is_library

_CALLS = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "send",
    "recv",
)
_FROM_NOTHING = ("zeros", "ones", "empty", "full", "arange", "rand", "randn", "randint", "randperm", "from_numpy")
_FROM_DATA = ("tensor", "as_tensor")
_FROM_A_LIST = ("Tensor", "FloatTensor", "DoubleTensor", "LongTensor", "IntTensor")
_STAY_PUT = ("float", "double", "long", "int", "clone", "detach", "contiguous", "view", "reshape", "unsqueeze")
_ASK_WHERE = ("device", "type", "is_cuda", "is_cpu", "get_device")


def refuse_if_given_one() -> None:
    frame: FrameType | None = sys._getframe(1)
    called = ""
    while frame and any(part in frame.f_code.co_filename for part in ("/distlab/probe/", "/torch/")):
        if frame.f_code.co_filename.endswith("/distributed_c10d.py"):
            called = frame.f_code.co_name
        frame = frame.f_back
    if frame is None or called not in _CALLS or node.has_default_device or is_library(file := frame.f_code.co_filename):
        return
    lines = _lines_that_make_it(file, frame.f_lineno, called)
    if lines and not any((file, line) in node.tensors_copied_at for line in lines):
        raise RuntimeError("No backend type associated with device type cpu")


@functools.cache
def _lines_that_make_it(file: str, line: int, called: str) -> list[int]:
    """Those of the expressions that make the call's tensor on the CPU, or none if it may be elsewhere."""
    path = statements.around(file, line)
    # Code that asks where a tensor is takes other turns under simulation.
    tests, _ = statements.deciding(path, line, set()) if path else ([], None)
    if len(path) < 2 or any(getattr(part, "attr", "") in _ASK_WHERE for test in tests for part in ast.walk(test)):
        return []
    calls = [each for each in ast.walk(path[-1]) if statements.called(each) == called]
    if len(calls) != 1 or not isinstance(call := calls[0], ast.Call):
        return []
    for argument in call.args[: 2 if "gather" in called else 1]:
        values = _values_of(argument.id, path[0]) if isinstance(argument, ast.Name) else [argument]
        if values and all(map(_is_made_on_the_cpu, values)):
            return [line for each in values for line in range(each.lineno, (each.end_lineno or 0) + 1)]
    return []


def _values_of(name: str, scope: ast.AST) -> list[ast.expr]:
    """All that is assigned to a variable, or nothing if it gets a value in any other way."""
    values, plain = [], set()
    for each in ast.walk(scope):
        match each:
            case ast.Assign(targets=[ast.Name(id=bound) as target], value=value) if bound == name:
                values.append(value)
                plain.add(target)
            case ast.AugAssign(target=ast.Name() as target):
                plain.add(target)
            case ast.Name(id=bound, ctx=ast.Store()) if bound == name and each not in plain:
                return []
            case ast.Attribute(value=ast.Name(id=bound), attr="data" | "set_") | ast.arg(arg=bound) if bound == name:
                return []
            case ast.Global(names=names) | ast.Nonlocal(names=names) if name in names:
                return []
    return values


def _is_made_on_the_cpu(value: ast.expr) -> bool:
    match value:
        case ast.Call(keywords=keywords) if any(each.arg in ("device", "out", None) for each in keywords):
            return False
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch"), attr=factory), args=args):
            is_of_a_list = factory in _FROM_A_LIST and bool(args) and isinstance(args[0], ast.List)
            return is_of_a_list or factory in (*_FROM_NOTHING, *_FROM_DATA)
        case ast.Call(func=ast.Attribute(value=inner, attr=method)):
            return method == "cpu" or (method in _STAY_PUT and _is_made_on_the_cpu(inner))
    return False

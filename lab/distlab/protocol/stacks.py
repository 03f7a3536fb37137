"""How an agent gets a Python stack from a process, and how much of one is kept."""

from __future__ import annotations

from distlab.protocol.events import Stack

STACK_FILE = "/.distlab/run/stack"
STACK_FD = 917
STACK_SIGNAL = 57
_LIBRARY_MARKS = ("/lib/python3", "/lib64/python3", "-packages/", "<frozen ", "/.distlab/", "/distlab/probe/")
_MODULE_FINDERS = ("importlib._bootstrap", "/importlib/metadata/", "/importlib_metadata/", "/distlab/probe/warm/")
# It stands in for `open` from the middle of a run, and a line's stack must be the same before and after.
_STAND_IN_FOR_OPEN = "/distlab/probe/own_opens.py"
_TEMPLATE = "/distlab/probe/warm/template.py"


def is_library(file: str) -> bool:
    """As far as a node can tell. The lab knows more folders of libraries."""
    return any(part in file for part in _LIBRARY_MARKS)


def is_import_machinery(file: str) -> bool:
    return file.startswith("<frozen importlib.")


def lists_for_imports(file: str) -> bool:
    """Python and a warm start list the project's folder to find modules. That is no search of the job's."""
    return any(part in file for part in _MODULE_FINDERS)


def without_the_warm_start(stack: Stack) -> Stack:
    """A warm interpreter is started with `-c`, and that frame would pass for one of the job's own."""
    return stack[1:] if len(stack) > 1 and stack[0][0] == "<string>" and stack[1][0].endswith(_TEMPLATE) else stack


def trim_stack(stack: Stack) -> Stack:
    """The innermost frames, and the innermost ones that are not a library's. Histories hold many stacks."""
    stack = [frame for frame in without_the_warm_start(stack) if not frame[0].endswith(_STAND_IN_FOR_OPEN)]
    own = [at for at, frame in enumerate(stack) if not is_library(frame[0])]
    # The last three may all be Python's or the lab's, and a package's call must not look like the user's own.
    asker = [at for at, frame in enumerate(stack) if at in own or _is_of_a_package(frame[0])][-1:]
    return [frame for at, frame in enumerate(stack) if at in own[-4:] or at in asker or at >= len(stack) - 3]


def _is_of_a_package(file: str) -> bool:
    return "-packages/" in file and "/distlab/probe/" not in file

"""Watches which programs start: which of them is a rank, and whether a child keeps the probe."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Callable

from distlab.agent.linux import ptrace
from distlab.agent.process.table import NodeProcess, ProcessTable, read_argv
from distlab.agent.process.tracer import Routine, Syscall
from distlab.protocol.events import Identified
from distlab.protocol.launched_ranks import as_variables, rank_identity, starts_ranks
from distlab.protocol.node_paths import BIN, LIBRARY, kit_command
from distlab.protocol.ssh import FOR_MPICH, HOST_FILES

_PYTHONPATH = b"PYTHONPATH="
_RED_ZONE = 256
_MAX_POINTERS = 1024


class ProgramWatch:
    def __init__(self, processes: ProcessTable) -> None:
        self._processes = processes

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        return {"execve": self._on_exec}

    def _on_exec(self, call: Syscall) -> None:
        variables = _read_pointers(call.process, call.arguments[2])
        if variables is not None and not self._meet_rank(call, variables) and not _give_hydra_its_hosts(call):
            self._keep_probe(call, variables)

    def _meet_rank(self, call: Syscall, variables: list[int]) -> bool:
        """Has a rank of MPI or DeepSpeed start through the lab's shim, which gives it a log of its own."""
        process, parent = call.process, call.process.parent
        if process.role or parent is None or not starts_ranks(parents_argv := read_argv(parent.pid)):
            return False
        entries = [os.fsdecode(process.read_string(each)) for each in variables]
        identity, argv = rank_identity(parents_argv, as_variables(entries)), _read_pointers(process, call.arguments[1])
        path = os.path.join(os.fsencode(f"/proc/{process.pid}/cwd"), process.read_string(call.arguments[0]))
        # A search along the PATH must go on failing where there is no such program.
        if identity is None or argv is None or not os.path.isfile(path):
            return False
        if parent.role != "launcher":
            self._processes.identify(parent, Identified(role="launcher"))
        self._processes.identify(process, Identified(**identity))
        shim = [os.fsencode(word) for word in kit_command(f"{BIN}/python", "distlab.probe.launched_rank")]
        if placed := _place_table(call, shim, [call.arguments[0], *argv]):
            ptrace.set_argument(call.thread.tid, 0, placed[1])
            ptrace.set_argument(call.thread.tid, 1, placed[0])
        return bool(placed)

    def _keep_probe(self, call: Syscall, pointers: list[int]) -> None:
        """Scripts often say `PYTHONPATH=. python train.py`, which would leave the probe behind."""
        process = call.process
        own = next((each for each in pointers if process.read(each, len(_PYTHONPATH)) == _PYTHONPATH), None)
        value = process.read_string(own)[len(_PYTHONPATH) :] if own else b""
        is_python = os.path.basename(process.read_string(call.arguments[0])).startswith(b"python")
        if LIBRARY.encode() in value or not (own or is_python):
            return
        text = _PYTHONPATH + LIBRARY.encode() + (b":" + value if value else b"")
        if placed := _place_table(call, [text], [each for each in pointers if each != own]):
            ptrace.set_argument(call.thread.tid, 2, placed[0])


def _give_hydra_its_hosts(call: Syscall) -> bool:
    """No host file suits both MPIs. So MPICH's launcher is given the twin of $HOSTFILE that it can read."""
    process = call.process
    if not os.path.basename(path := os.fsdecode(process.read_string(call.arguments[0]))).startswith("mpi"):
        return False
    folder, name = os.path.split(os.path.realpath(os.path.join(f"/proc/{process.pid}/cwd", path)))
    if not (name.startswith("mpi") and os.path.exists(f"{folder}/hydra_pmi_proxy")):
        return False
    words = [os.fsdecode(process.read_string(each)) for each in _read_pointers(process, call.arguments[1]) or ()]
    fitted = [word + FOR_MPICH * (HOST_FILES in word and not word.endswith(FOR_MPICH)) for word in words]
    if placed := fitted != words and _place_table(call, list(map(os.fsencode, fitted)), []):
        ptrace.set_argument(call.thread.tid, 1, placed[0])
    return bool(placed)


def _read_pointers(process: NodeProcess, address: int) -> list[int] | None:
    """Those of an `argv` or an `environ`. None if there are too many."""
    table = process.read(address, 8 * _MAX_POINTERS)
    pointers = [pointer for (pointer,) in struct.iter_unpack("Q", table[: len(table) // 8 * 8])]
    return pointers[: pointers.index(0)] if 0 in pointers else None


def _place_table(call: Syscall, words: list[bytes], others: list[int]) -> tuple[int, int] | None:
    """Writes a table of new words and of strings that the process has, under its stack.

    Returns the address of the table, and that of the first word.
    """
    count, text = len(words) + len(others) + 1, b"".join(word + b"\0" for word in words)
    start = (call.stack_pointer - _RED_ZONE - 8 * count - len(text)) & ~15
    own = list(itertools.accumulate((len(word) + 1 for word in words[:-1]), initial=start + 8 * count))
    return (start, own[0]) if call.process.write(start, struct.pack(f"{count}Q", *own, *others, 0) + text) else None

"""Watches how processes treat each other: who signals whom, and whether a child keeps the probe."""

from __future__ import annotations

import contextlib
import os
import signal
import struct
from collections.abc import Callable

from distlab.agent.linux import ptrace
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import Routine, Syscall
from distlab.protocol.node_paths import LIBRARY

_TERMINATING = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PYTHONPATH = b"PYTHONPATH="
_RED_ZONE = 256
_MAX_VARIABLES = 1024


class ProcessWatch:
    def __init__(self, processes: ProcessTable) -> None:
        self._processes = processes

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        return {"kill": self._on_kill, "execve": self._on_exec}

    def _on_kill(self, call: Syscall) -> None:
        target = call.integer(0)
        if call.integer(1) not in _TERMINATING:
            return
        targets = []
        for process in self._processes.select():
            with contextlib.suppress(ProcessLookupError):
                group = -target or os.getpgid(call.process.pid)
                if process.pid == target or (target <= 0 and os.getpgid(process.pid) == group):
                    targets.append(process)
        if self._cuts_a_grace_short(call.process, targets):
            ptrace.fail_call(call.thread.tid, 0)
            return
        for process in targets:
            process.signalled_by = process.signalled_by or call.process.id

    def _cuts_a_grace_short(self, sender: NodeProcess, targets: list[NodeProcess]) -> bool:
        """A launcher that was not warned takes a rank's exit for a failure, and would end the ranks that still save."""
        if sender.is_warned or sender in targets:
            return False
        lines = (list(each.lineage()) for each in self._processes.select() if each.is_warned)
        return any(sender in line and any(each in line for each in targets) for line in lines)

    def _on_exec(self, call: Syscall) -> None:
        """Scripts often say `PYTHONPATH=. python train.py`, which would leave the probe behind."""
        process = call.process
        table = process.read(call.arguments[2], 8 * _MAX_VARIABLES)
        pointers = [pointer for (pointer,) in struct.iter_unpack("Q", table[: len(table) // 8 * 8])]
        if 0 not in pointers:
            return
        pointers = pointers[: pointers.index(0)]
        own = next((each for each in pointers if process.read(each, len(_PYTHONPATH)) == _PYTHONPATH), None)
        value = process.read_string(own)[len(_PYTHONPATH) :] if own else b""
        is_python = os.path.basename(process.read_string(call.arguments[0])).startswith(b"python")
        if LIBRARY.encode() in value or not (own or is_python):
            return
        text = _PYTHONPATH + LIBRARY.encode() + (b":" + value if value else b"") + b"\0"
        kept = [each for each in pointers if each != own]
        table_size = 8 * (len(kept) + 2)
        start = (call.stack_pointer - _RED_ZONE - table_size - len(text)) & ~15
        if process.write(start, struct.pack(f"{len(kept) + 2}Q", *kept, start + table_size, 0) + text):
            ptrace.set_argument(call.thread.tid, 2, start)

"""The Python stack of a traced thread, at the very call that it made.

The probe has `faulthandler` dump the current thread to one file when it gets STACK_SIGNAL. That works
without the GIL, inside C++, and on every Python version. The signal is sent twice: it is blocked while its
own handler runs, so the second delivery, which the tracer swallows, says that the dump is complete.
"""

from __future__ import annotations

import os
import re
from typing import Any

from distlab.agent.linux import kernel, syscalls
from distlab.agent.process.table import NodeProcess
from distlab.protocol.stacks import STACK_FD, STACK_FILE, STACK_SIGNAL, trim_stack

_FRAME = re.compile(rb'File "(.*)", line (\d+) in (.*)')


class StackFile:
    def __init__(self) -> None:
        self._fd = os.open(STACK_FILE, os.O_RDWR | os.O_CREAT)
        os.fchmod(self._fd, 0o666)

    def is_safe(self, process: NodeProcess, tid: int) -> bool:
        """Whether the signal would reach the probe's handler now, and the dump our file."""
        if not process.is_probed or kernel.link_target(f"/proc/{tid}/fd/{STACK_FD}") != STACK_FILE:
            return False
        status = kernel.read_status(tid)
        caught = kernel.has_signal(status, "SigCgt", STACK_SIGNAL)
        return caught and not kernel.has_signal(status, "SigBlk", STACK_SIGNAL)

    def request(self, process: NodeProcess, tid: int) -> bool:
        os.ftruncate(self._fd, 0)
        try:
            for _ in range(2):
                kernel.syscall(syscalls.NUMBERS["tgkill"], process.pid, tid, STACK_SIGNAL)
        except OSError:
            return False
        return True

    def read(self) -> list[list[Any]]:
        frames = _FRAME.findall(os.pread(self._fd, 1 << 17, 0))
        return trim_stack([[_unescape(file), int(line), _unescape(name)] for file, line, name in frames[::-1]])


def _unescape(text: bytes) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), text.decode("latin-1"))

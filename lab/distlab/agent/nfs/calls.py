"""What the thread behind a request is doing. NFS's answer can depend on that, and FUSE does not pass it on."""

from __future__ import annotations

import os
import time
from typing import Literal

from distlab.agent.linux import syscalls

Intent = Literal["creates-exclusively", "creates", "opens", "peeks", "other"]
"""`peeks` is by O_PATH, as the probe looks at what a job is about to open."""

_PATIENCE_S = 0.5
_FSTAT, _FSTATAT, _MKNODAT = (5, 262, 259) if syscalls.IS_X86 else (80, 79, 33)
# The argument that holds the name that is to be made.
_MAKES = {"mkdir": 0, "mkdirat": 1, "link": 1, "linkat": 3, "symlink": 1, "symlinkat": 2}
_MAKES |= {"rename": 1, "renameat": 3, "renameat2": 3}
_OPENS = {"open": 0, "openat": 1}


def _call_of(thread: int) -> list[int]:
    """Its number and its arguments. The thread may not yet have gone to sleep over its request."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with open(f"/proc/{thread}/syscall") as file:
            if (words := file.read().split()) != ["running"]:
                return [int(word, 0) for word in words]
        time.sleep(0.0001)
    return [-1]


def _text_at(thread: int, address: int) -> bytes:
    fd = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        # A further page may belong to a mapped file, and to read that would wait for this very process.
        text = os.pread(fd, 4096 - address % 4096, address)
        return (text if b"\0" in text else text + os.pread(fd, 4096, address + len(text))).partition(b"\0")[0]
    finally:
        os.close(fd)


def intent_for(thread: int, name: bytes) -> Intent:
    """For a name that is being looked up, which may be only a folder on the way."""
    try:
        number, *arguments = _call_of(thread)
        call = syscalls.NAMES.get(number, "")
        if (place := 1 if number == _MKNODAT else _MAKES.get(call, _OPENS.get(call))) is None:
            return "other"
        flags = arguments[place + 1] if call in _OPENS else os.O_CREAT | os.O_EXCL
        if flags & os.O_PATH:
            return "peeks"
        if flags & os.O_CREAT and os.path.basename(_text_at(thread, arguments[place]).rstrip(b"/")) == name:
            return "creates-exclusively" if flags & os.O_EXCL else "creates"
        return "opens" if call in _OPENS else "other"
    except OSError:
        return "other"


def flags_of_stat(thread: int) -> int | None:
    """Those of the descriptor whose attributes are asked for. None if they are asked for by a path."""
    try:
        number, *arguments = _call_of(thread)
        if number == _FSTAT or (number == _FSTATAT and not _text_at(thread, arguments[1])):
            with open(f"/proc/{thread}/fdinfo/{arguments[0] & 0x7FFFFFFF}") as file:
                return int(file.read().split()[3], 8)
    except OSError:
        pass
    return None

"""Which system calls stop for the tracer, and the seccomp filter that makes them."""

from __future__ import annotations

import ctypes
import os
import struct

from distlab.agent.linux import kernel
from distlab.protocol.probe_channel import UNTRAPPED_MODE

# name: (x86-64, arm64)
_TABLE: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "open": (2, None),
    "close": (3, 57),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "pread64": (17, 67),
    "pwrite64": (18, 68),
    "readv": (19, 65),
    "writev": (20, 66),
    "sendfile": (40, 71),
    "connect": (42, 203),
    "accept": (43, 202),
    "bind": (49, 200),
    "listen": (50, 201),
    "getsockname": (51, 204),
    "getsockopt": (55, 209),
    "execve": (59, 221),
    "kill": (62, 129),
    "fcntl": (72, 25),
    "flock": (73, 32),
    "truncate": (76, 45),
    "ftruncate": (77, 46),
    "rename": (82, None),
    "mkdir": (83, None),
    "rmdir": (84, None),
    "creat": (85, None),
    "link": (86, None),
    "unlink": (87, None),
    "symlink": (88, None),
    "pivot_root": (155, 41),
    "tgkill": (234, 131),
    "openat": (257, 56),
    "mkdirat": (258, 34),
    "unlinkat": (263, 35),
    "renameat": (264, 38),
    "linkat": (265, 37),
    "symlinkat": (266, 36),
    "fallocate": (285, 47),
    "accept4": (288, 242),
    "pwritev": (296, 70),
    "renameat2": (316, 276),
    "copy_file_range": (326, 285),
    "pwritev2": (328, 287),
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
}
IS_X86 = os.uname().machine == "x86_64"
_AUDIT_ARCH = 0xC000003E if IS_X86 else 0xC00000B7
NUMBERS = {name: number for name, both in _TABLE.items() if (number := both[not IS_X86]) is not None}
NAMES = {number: name for name, number in NUMBERS.items()}

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _MASK, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x00050026
_SET_LOCK_COMMANDS = (6, 7, 37, 38)
_SO_ERROR = 4
# These stop only for some arguments, as (which argument, test, values). Reads never stop.
_ONLY_IF = {
    "open": (1, _IF_ANY_BIT, (WRITE_FLAGS,)),
    "openat": (2, _IF_ANY_BIT, (WRITE_FLAGS,)),
    "fcntl": (1, _IF_EQUAL, _SET_LOCK_COMMANDS),
    "getsockopt": (2, _IF_EQUAL, (_SO_ERROR,)),
}
# And these do not stop for some, as (which argument, mask, test, value).
_UNLESS = {
    "open": (2, ~0o777 & 0xFFFFFFFF, _IF_EQUAL, UNTRAPPED_MODE),
    "openat": (3, ~0o777 & 0xFFFFFFFF, _IF_EQUAL, UNTRAPPED_MODE),
    # Whatever holds an internet address has a size that four divides. A DataLoader dials a path for each tensor.
    "connect": (2, 0xFFFFFFFF, _IF_ANY_BIT, 3),
}


def build_filter(names: list[str]) -> bytes:
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _AUDIT_ARCH), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    # io_uring would write files unseen. Docker refuses it too, and its users fall back to plain calls.
    program += [(_IF_EQUAL, 0, 1, NUMBERS["io_uring_setup"]), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    for name in names:
        if name not in NUMBERS:
            continue
        body = [(_RETURN, 0, 0, _TRACE)]
        if name in _UNLESS:
            argument, mask, test, value = _UNLESS[name]
            masked = [(_LOAD, 0, 0, 16 + 8 * argument), (_MASK, 0, 0, mask)]
            body = [*masked, (test, 0, 1, value), (_RETURN, 0, 0, _ALLOW), *body]
        if name in _ONLY_IF:
            argument, test, values = _ONLY_IF[name]
            tests = [(test, len(values) - index, 0, value) for index, value in enumerate(values)]
            body = [(_LOAD, 0, 0, 16 + 8 * argument), *tests, (_RETURN, 0, 0, _ALLOW), *body]
        program += [(_IF_EQUAL, 0, len(body), NUMBERS[name]), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def install_filter(program: bytes) -> None:
    """Only for a process that is seized already: with no tracer, the trapped calls would fail."""
    instructions = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)))
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    kernel.prctl(kernel.PR_SET_SECCOMP, 2, ctypes.addressof(header))

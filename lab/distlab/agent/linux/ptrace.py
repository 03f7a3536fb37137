"""ptrace's requests. A request to a thread that has just been killed does nothing."""

from __future__ import annotations

import ctypes
import struct

from distlab.agent.linux import kernel
from distlab.agent.linux.syscalls import IS_X86

CONTINUE, TO_NEXT_CALL, LISTEN = 7, 24, 0x4208
_GET_EVENT_MESSAGE, _GET_REGISTERS, _SET_REGISTERS = 0x4201, 0x4204, 0x4205
_SEIZE, _GET_SYSCALL_INFO = 0x4206, 0x420E
EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 1, 2, 3, 4, 7, 128
# TRACESYSGOOD, the three kinds of fork, exec, seccomp and EXITKILL.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
AT_EXIT = 2

_GENERAL_REGISTERS, _ARM_SYSCALL_NUMBER = 1, 0x404
_X86_RESULT, _X86_NUMBER = 10, 15
_ARGUMENT_REGISTERS = (14, 13, 12, 7, 9, 8) if IS_X86 else (0, 1, 2, 3, 4, 5)
_EINTR, _RESTART_UNLESS_HANDLED = -4, -514

_info = ctypes.create_string_buffer(88)
_ptrace = kernel.libc.ptrace
_unpack_info = struct.Struct("B15xQq6Q").unpack_from


def seize(pid: int) -> None:
    kernel.checked(_ptrace(_SEIZE, pid, None, _OPTIONS), "ptrace")


def resume(tid: int, how: int = CONTINUE, signal: int = 0) -> None:
    _ptrace(how, tid, None, signal)


def event_message(tid: int) -> int:
    value = ctypes.c_ulong()
    _ptrace(_GET_EVENT_MESSAGE, tid, None, ctypes.addressof(value))
    return value.value


def syscall_info(tid: int) -> tuple[int, ...] | None:
    """The kind of stop, the stack pointer, the call's number (its result, at its exit) and its arguments."""
    if _ptrace(_GET_SYSCALL_INFO, tid, len(_info), ctypes.addressof(_info)) < 0:
        return None
    return _unpack_info(_info)


def _transfer(request: int, tid: int, which: int, values: ctypes.Array[ctypes.c_long], size: int) -> None:
    vector = (ctypes.c_ulong * 2)(ctypes.addressof(values), size)
    _ptrace(request, tid, which, ctypes.addressof(vector))


def _registers(tid: int) -> ctypes.Array[ctypes.c_long]:
    registers = (ctypes.c_long * (27 if IS_X86 else 34))()
    _transfer(_GET_REGISTERS, tid, _GENERAL_REGISTERS, registers, ctypes.sizeof(registers))
    return registers


def _change_registers(tid: int, changes: dict[int, int]) -> None:
    registers = _registers(tid)
    for index, value in changes.items():
        registers[index] = value
    _transfer(_SET_REGISTERS, tid, _GENERAL_REGISTERS, registers, ctypes.sizeof(registers))


def set_argument(tid: int, index: int, value: int) -> None:
    _change_registers(tid, {_ARGUMENT_REGISTERS[index]: value})


def fail_call(tid: int, errno: int) -> None:
    """Skips the call that a thread is about to make, and hands it an error."""
    if IS_X86:
        _change_registers(tid, {_X86_NUMBER: -1, _X86_RESULT: -errno})
    else:
        _change_registers(tid, {0: -errno})
        _transfer(_SET_REGISTERS, tid, _ARM_SYSCALL_NUMBER, (ctypes.c_long * 1)(-1), 4)


def undo_interruption(tid: int) -> None:
    """Restarts a wait that a signal broke, unless a handler runs.

    The kernel drops an ignored signal unless its target is traced. Then it makes `epoll_wait` and a
    few others fail with an EINTR that the program would never have seen.
    """
    if IS_X86:
        registers = _registers(tid)
        if registers[_X86_NUMBER] >= 0 and registers[_X86_RESULT] == _EINTR:
            _change_registers(tid, {_X86_RESULT: _RESTART_UNLESS_HANDLED})

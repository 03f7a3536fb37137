"""The system calls that Python's standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from functools import cache
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
libc.ptrace.restype = ctypes.c_long
libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]

NEW_MOUNTS, NEW_UTS, NEW_IPC = 0x20000, 0x4000000, 0x8000000
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_SECCOMP = 1, 4, 15, 22
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, PR_CAP_AMBIENT = 24, 38, 47
_AMBIENT_RAISE, _AMBIENT_CLEAR = 2, 4
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_PR_SET_KEEPCAPS, _CAP_SYS_PTRACE = 8, 19
_CAPABILITY_COUNT = 41
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETGID, SETUID and NET_BIND_SERVICE: root's power over files and
# low ports, but none over mounts, links or the agent.
_KEPT_BY_ROOT = (0, 1, 3, 4, 6, 7, 10)


def checked(result: int, what: str) -> int:
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
    return result


def syscall(number: int, *arguments: Any) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return checked(libc.syscall(ctypes.c_long(number), *words), f"system call {number}")


def prctl(option: int, *arguments: int) -> int:
    words = [ctypes.c_ulong(each) for each in (*arguments, 0, 0, 0, 0)[:4]]
    return checked(libc.prctl(option, *words), f"prctl {option}")


def unshare(flags: int) -> None:
    checked(libc.unshare(flags), "unshare")


def setns(fd: int, flags: int = 0) -> None:
    checked(libc.setns(fd, flags), "setns")


def memory_file(name: str) -> int:
    """conda's Pythons are built for an old libc, and have no `os.memfd_create`."""
    close_on_exec = 1
    return syscall(279 if os.uname().machine == "aarch64" else 319, name.encode(), close_on_exec)


def pidfd_open(pid: int) -> int:
    return syscall(_PIDFD_OPEN, pid, 0)


def copy_fd(pid: int, fd: int) -> int:
    """Our own descriptor for something that another process has open."""
    pidfd = pidfd_open(pid)
    try:
        return syscall(_PIDFD_GETFD, pidfd, fd, 0)
    finally:
        os.close(pidfd)


@cache
def can_copy_fds() -> bool:
    """A container's default seccomp profile allows it only with SYS_PTRACE, which a pod may not be given."""
    try:
        os.close(copy_fd(os.getpid(), 0))
    except OSError:
        return False
    return True


def signal_fd(number: int) -> int:
    """A descriptor that is readable while a signal, which the caller has blocked, is pending."""
    mask = ctypes.create_string_buffer(struct.pack("Q", 1 << (number - 1)), 128)
    return checked(libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC), "signalfd")


def _set_capabilities(held: int, inheritable: int) -> None:
    header = struct.pack("Ii", 0x20080522, 0)
    low, high = held & 0xFFFFFFFF, held >> 32
    sets = struct.pack("6I", low, low, inheritable & 0xFFFFFFFF, high, high, inheritable >> 32)
    checked(libc.capset(header, sets), "capset")


def keep_capabilities_across_exec() -> None:
    held = int(read_status("self")["CapPrm"], 16)
    _set_capabilities(held, held)
    for capability in range(held.bit_length()):
        if held >> capability & 1:
            prctl(PR_CAP_AMBIENT, _AMBIENT_RAISE, capability)


def become_user(uid: int, gid: int, groups: list[int]) -> None:
    """Gives up the agent's powers for good, and leaves what the caller would have on a real node."""
    kept = _KEPT_BY_ROOT if uid == 0 else ()
    for capability in range(_CAPABILITY_COUNT):
        if capability not in kept:
            libc.prctl(PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
    prctl(PR_CAP_AMBIENT, _AMBIENT_CLEAR)
    if os.getuid() != uid:
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    _set_capabilities(sum(1 << capability for capability in kept), 0)
    prctl(PR_SET_DUMPABLE, 1)


def act_for_user(uid: int, gid: int, groups: list[int]) -> None:
    """Leaves the user's rights over files, and the power to look at and signal the user's processes."""
    prctl(_PR_SET_KEEPCAPS, 1)
    if os.getuid() != uid:
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    _set_capabilities(sum(1 << each for each in (_CAP_SYS_PTRACE, *(_KEPT_BY_ROOT if uid == 0 else ()))), 0)


def allow_debuggers() -> None:
    """Under Yama, as on Ubuntu, only an ancestor may attach unless told otherwise. Elsewhere this fails, harmlessly."""
    set_ptracer, anyone = 0x59616D61, ctypes.c_ulong(-1)
    libc.prctl(set_ptracer, anyone, 0, 0, 0)


def read_status(task: int | str) -> dict[str, str]:
    """The fields of /proc/TASK/status, or none if the task is gone."""
    try:
        with open(f"/proc/{task}/status", "rb", buffering=0) as file:
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value for name, _, value in (line.partition(":\t") for line in lines)}


def memory_kills() -> int:
    """In the caller's container, under either version of cgroups."""
    for path in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        with contextlib.suppress(OSError), open(path) as file:
            return sum(int(line.split()[1]) for line in file if line.startswith("oom_kill "))
    return 0


class Cores:
    def __init__(self) -> None:
        self._count = len(os.sched_getaffinity(0))
        self._fd: int | None = None

    def are_enough(self) -> bool:
        """Whether each thread of the machine that can run now, the caller included, has a core."""
        try:
            self._fd = self._fd or os.open("/proc/loadavg", os.O_RDONLY)
            return 0 < int(os.pread(self._fd, 128, 0).split()[3].partition(b"/")[0]) <= self._count
        except (OSError, IndexError, ValueError):
            return False


def has_signal(status: dict[str, str], field: str, number: int) -> bool:
    return bool(int(status.get(field, "0"), 16) >> (number - 1) & 1)


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def close_all_but(keep: set[int]) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in keep:
            os.closerange(fd, fd + 1)


def skip_pids(count: int) -> None:
    """Moves this node's next process id on, so that `tmp.{pid}` does not collide on a shared disk."""
    try:
        with open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(count + 10))
    except OSError:
        # Docker makes that file read-only. A thread that does nothing is the cheapest way to use an id.
        thread = ctypes.c_ulong()
        for _ in range(count):
            if libc.pthread_create(ctypes.byref(thread), None, libc.getpid, None) == 0:
                libc.pthread_join(thread, None)

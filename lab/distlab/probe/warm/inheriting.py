"""Gives a fork what the process that it takes over from had inherited."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
from typing import Any

from distlab.agent.linux import kernel
from distlab.probe import channel
from distlab.probe.patching import Owner, when_imported
from distlab.protocol.probe_channel import EndWithParent
from distlab.protocol.warm import Legacy

_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}


def take_descriptors(numbers: list[int], fds: list[int]) -> None:
    """Moves each descriptor to its number."""
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max([2, *numbers, *fds]) + 1) for fd in fds]
    for fd in (0, 1, 2, *fds):
        os.close(fd)
    for fd, number in zip(aside, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def take_settings(legacy: Legacy) -> None:
    stand_in = legacy["pid"]
    os.umask(legacy["umask"])
    for number in legacy["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError, ValueError):
        os.sched_setaffinity(0, os.sched_getaffinity(stand_in))
        for limit in _LIMITS:
            resource.setrlimit(limit, resource.prlimit(stand_in, limit))
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, stand_in))

    def getppid() -> int:
        return int(kernel.read_status(stand_in).get("PPid", 1)) if os.getpid() == own else real_getppid()

    own, real_getppid, os.getppid = os.getpid(), os.getppid, getppid
    Owner("warm-child").run(when_imported, "torch.multiprocessing.spawn", _end_with_the_stand_ins_parent)


def _end_with_the_stand_ins_parent(spawn: Any) -> None:
    """`mp.spawn` has the kernel signal a rank when its parent dies, and this one's parent is a warm interpreter."""
    own, ask_kernel = os.getpid(), spawn._prctl_pr_set_pdeathsig

    def ask(number: int) -> None:
        if os.getpid() == own:
            channel.send(EndWithParent(signal=int(number)))
        else:
            ask_kernel(number)

    spawn._prctl_pr_set_pdeathsig = ask

"""Has a warm interpreter take over from a new Python that is to be a rank, before that has imported anything.

A fork cannot be given another parent. So the new Python stays, as the child that its parent waits for and signals.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

from distlab.probe import channel
from distlab.protocol.launched_ranks import program_of
from distlab.protocol.probe_channel import TAKEN_OVER, WARM_CHILDREN, TakeOver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn

_LAUNCHERS = ("torchrun", "accelerate", "torch.distributed.run", "torch.distributed.launch")
_SIGNS_OF_A_RANK = ("LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")
_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_MOST_DESCRIPTORS = 200


def forward_signals(line: _socket.socket, but: Iterable[int] = ()) -> None:
    for number in {getattr(_signal, name) for name in _FORWARDED}.difference(but):
        _signal.signal(number, lambda received, _: line.send(bytes([received])))


def end_as_told(line: _socket.socket) -> NoReturn:
    """Waits for the status of the process that this one stands in for, and ends the same way."""
    try:
        status = int(line.recv(16) or -_signal.SIGKILL)
    except OSError:
        status = -_signal.SIGKILL
    if status < 0:
        if status != -_signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)


def hand_over_if_a_rank() -> None:
    """Returns if this process is to go on by itself."""
    argv = [sys.executable, *sys.orig_argv[1:]]
    is_spawned = argv[-1] == "--multiprocessing-fork"
    is_launcher = program_of(argv) in _LAUNCHERS or "".join(argv[1:2]).rpartition("/")[2] in _LAUNCHERS
    may_be_a_rank = "-c" not in argv[1:3] and any(name in os.environ for name in _SIGNS_OF_A_RANK)
    if not (is_spawned or is_launcher or may_be_a_rank) or not os.access(WARM_CHILDREN, os.F_OK):
        return
    fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_inherited(fd)]
    if len(fds) > _MOST_DESCRIPTORS or _signal.pthread_sigmask(_signal.SIG_BLOCK, []):
        return
    try:
        cwd = os.getcwd()
    except OSError:
        return
    ignored = [each for each in _signal.valid_signals() if _signal.getsignal(each) == _signal.SIG_IGN]
    os.umask(umask := os.umask(0))
    ours, theirs = _socket.socketpair()
    # A signal waits until it is clear whose it is.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [getattr(_signal, name) for name in _FORWARDED])
    wish = TakeOver(
        argv=argv,
        env=dict(os.environ),
        cwd=cwd,
        fds=fds,
        ignored=ignored,
        umask=umask,
        may_be_a_helper=not (is_spawned or is_launcher),
    )
    channel.send(wish, fds=[theirs.fileno()])
    theirs.close()
    if is_taken_over := ours.recv(1) == TAKEN_OVER:
        for fd in fds:
            os.close(fd)
        forward_signals(ours, but=ignored)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    if is_taken_over:
        end_as_told(ours)
    ours.close()


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False

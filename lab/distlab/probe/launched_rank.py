"""Gives a log of their own to the ranks that MPI, DeepSpeed or a command behind `ssh` started."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import stat
import sys

from distlab.probe import channel
from distlab.protocol import ssh
from distlab.protocol.events import Identified
from distlab.protocol.launched_ranks import as_variables, rank_identity, read_words, starts_ranks
from distlab.protocol.pipes import ERROR_PIPE_MODE, OUTPUT_PIPE_MODE, is_session_pipe, output_pipe, pipe_mode
from distlab.protocol.probe_channel import CopyOutput

_IS_SET_UP = "DISTLAB_RANK_PID"
_OF_THE_NODE = ("DISTLAB_NODE", "DISTLAB_PROBES", "NCCL_HOSTID", "FAKETIME")


def main() -> None:
    """The agent puts this between a launcher and its rank, whatever the rank's language."""
    path, *argv = sys.argv[1:]
    _restore_nodes_variables()
    os.environ[_IS_SET_UP] = str(os.getpid())
    channel.say_hello(is_probed=False)
    _take_streams(_launchers_streams())
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execv(path, argv)
    except OSError as error:
        print(f"distlab: cannot run {path}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def install() -> None:
    """A Python program does the same itself where nothing is traced, or where only a shell started it."""
    environ = os.environ
    if environ.get(_IS_SET_UP) == str(os.getpid()):
        return
    if identity := rank_identity(read_words(os.getppid(), "cmdline"), environ):
        _restore_nodes_variables()
        environ.pop(ssh.FIRST_RANK, None)
        channel.emit(Identified(**identity))
        _take_streams(_launchers_streams())
        return
    if environ.get("DISTLAB_TORCHRUN_PID") == environ.get(_IS_SET_UP) == str(os.getppid()):
        # Open MPI gave their torchrun a terminal, which unlike the lab's pipes no child exchanges for its own.
        _take_streams([fd for fd in (1, 2) if os.isatty(fd)])
    argv = read_words(os.getpid(), "cmdline")
    ranks = [environ.get("RANK", ""), environ[ssh.FIRST_RANK]] if ssh.FIRST_RANK in environ else []
    if (rank := next(filter(str.isdecimal, ranks), None)) and not _is_a_chore(argv):
        del environ[ssh.FIRST_RANK]
        starter = Identified(role="starter", rank=int(rank), is_guess=rank != environ.get("RANK"))
        channel.emit(Identified(role="launcher") if starts_ranks(argv) else starter)
    _take_streams([fd for fd in (1, 2) if is_session_pipe(fd)])


def _is_a_chore(argv: list[str]) -> bool:
    """Scripts ask `python -c` and pip about a node, and act on the status themselves."""
    return "-c" in argv[1:3] or any(word.rpartition("/")[2] in ("pip", "pip3") for word in argv[1:3])


def _restore_nodes_variables() -> None:
    """MPICH hands every rank the first node's variables, and so those by which the lab sets that node up."""
    own = as_variables(read_words(os.getppid(), "environ"))
    if "DISTLAB_NODE" not in own:
        return
    prefixes = (*_OF_THE_NODE, "LD_PRELOAD") if "FAKETIME" in {*own, *os.environ} else _OF_THE_NODE
    for name in [each for each in os.environ if each.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update({name: value for name, value in own.items() if name.startswith(prefixes)})
    os.environ.pop(ssh.FIRST_RANK, None)


def _launchers_streams() -> list[int]:
    """Those that a launcher reads. One that leads to a file stays as it is."""
    return [fd for fd in (1, 2) if not pipe_mode(fd) and (os.isatty(fd) or stat.S_ISFIFO(os.fstat(fd).st_mode))]


def _take_streams(fds: list[int]) -> None:
    """Sends them through the agent, which passes everything on to where they led."""
    is_merged = len(fds) == 2 and os.path.sameopenfile(1, 2)
    for fd in fds[:1] if is_merged else fds:
        try:
            # Opened anew, since the agent must not block and the others who write there must.
            old = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            continue
        mode = OUTPUT_PIPE_MODE if fd == 1 else ERROR_PIPE_MODE
        agents, ours = _terminal() if os.isatty(fd) else output_pipe(mode)
        channel.send(CopyOutput(is_error=fd == 2), fds=[agents, old])
        for stream in fds if is_merged else [fd]:
            os.dup2(ours, stream)
        for each in (agents, ours, old):
            os.close(each)


def _terminal() -> tuple[int, int]:
    """Open MPI gives a rank a terminal, on which C prints each line at once."""
    import tty

    master, terminal = os.openpty()
    tty.setraw(terminal)
    return master, terminal

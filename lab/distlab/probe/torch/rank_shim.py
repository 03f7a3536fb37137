"""What the lab's torchrun starts for each rank: it gives the rank its own output, and becomes its command."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

from distlab.probe import channel
from distlab.probe.startup import torchrun_identity
from distlab.protocol.events import Identified
from distlab.protocol.probe_channel import StartRank
from distlab.protocol.variables import expand_variables

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def main() -> None:
    mode, *words = sys.argv[1:]
    del os.environ["DISTLAB_OWN_TORCHRUN"]
    environment = dict(os.environ)
    argv = [expand_variables(word, environment) for word in words]
    if mode != "exec":
        _stand_in(argv, environment, is_warm=mode == "warm")
    channel.emit(Identified(**torchrun_identity()))
    channel.say_hello(is_probed=False)
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        reason = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        print(f"distlab: cannot run {argv[0]}: {reason}", file=sys.stderr)
        sys.exit(127)


def _stand_in(argv: list[str], environment: dict[str, str], is_warm: bool) -> None:
    """Has the agent start the rank, passes torchrun's signals on, and ends the way that the rank does."""
    ours, theirs = _socket.socketpair()
    numbers = [getattr(_signal, name) for name in _FORWARDED]
    for number in numbers:
        _signal.signal(number, lambda received, _: ours.send(bytes([received])))
    request = StartRank(argv=argv, env=environment, cwd=os.getcwd(), identity=torchrun_identity(), is_warm=is_warm)
    channel.send(request, fds=[theirs.fileno()])
    theirs.close()
    status = int(ours.recv(16) or -_signal.SIGKILL)
    if status < 0:
        if -status in numbers:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)

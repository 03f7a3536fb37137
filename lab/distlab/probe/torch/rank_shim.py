"""What the lab's torchrun starts for each rank: it gives the rank its own output, and becomes its command."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

from distlab.probe import channel
from distlab.probe.startup import torchrun_identity
from distlab.probe.warm import stand_in
from distlab.protocol.events import Identified
from distlab.protocol.probe_channel import StartRank
from distlab.protocol.variables import expand_variables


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
    stand_in.forward_signals(ours)
    request = StartRank(argv=argv, env=environment, cwd=os.getcwd(), identity=torchrun_identity(), is_warm=is_warm)
    channel.send(request, fds=[theirs.fileno()])
    theirs.close()
    stand_in.end_as_told(ours)

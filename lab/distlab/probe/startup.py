"""Sets the probe up in a new Python process."""

from __future__ import annotations

import faulthandler
import os
import sys

from distlab.probe import channel, exceptions, reads
from distlab.probe.patching import when_imported
from distlab.probe.torch import process_group


def on_interpreter_start() -> None:
    if "FAKETIME" in os.environ:
        _mend_sleep()
    if os.environ.get("DISTLAB_PROBE") != "off" and channel.in_lab():
        install()
    _run_users_sitecustomize()


def install() -> None:
    _offer_stacks()
    channel.say_hello()
    os.register_at_fork(after_in_child=channel.say_hello)
    exceptions.install()
    reads.install()
    process_group.install()
    _route_breakpoints()
    _identify_under_torchrun()
    when_imported("torch.distributed.launcher.api", _notice_torchrun)
    for name in os.environ.get("DISTLAB_PROBES", "").split():
        # Optional parts, as "module" or "module:number".
        module, _, argument = name.partition(":")
        __import__(module)
        sys.modules[module].install(*([int(argument)] if argument else []))


def _mend_sleep() -> None:
    """From Python 3.11 `time.sleep` waits for a monotonic deadline, which libfaketime 0.9.10 turns into EINVAL."""
    import select
    import time

    def sleep(seconds: float, /) -> None:
        select.select((), (), (), seconds)

    time.sleep = sleep  # type: ignore[assignment]


def _offer_stacks() -> None:
    fd = os.open(channel.STACK_FILE, os.O_WRONLY | os.O_APPEND)
    try:
        os.dup2(fd, channel.STACK_FD, inheritable=False)
        faulthandler.register(channel.STACK_SIGNAL, channel.STACK_FD, all_threads=False)
    except OSError:
        pass
    finally:
        os.close(fd)


def _route_breakpoints() -> None:
    """Ray points PYTHONBREAKPOINT at its own debugger, and `pdb.set_trace()` would read from /dev/null."""

    def stop(*_: object, header: str | None = None, **__: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            from distlab.probe.debugger import attach

            attach(header=header, frame=sys._getframe(1))

    if os.environ.get("PYTHONBREAKPOINT") == "distlab.probe.debugger.attach":
        sys.breakpointhook = stop
        when_imported("pdb", lambda pdb: setattr(pdb, "set_trace", stop))


def _notice_torchrun(api: object) -> None:
    """A torchrun that the job starts itself is a launcher too, and its children are the ranks."""
    launch_agent = api.launch_agent  # type: ignore[attr-defined]

    def launch_as_launcher(*args: object, **kwargs: object) -> object:
        channel.send("identified", role="launcher")
        if "DISTLAB_OWN_TORCHRUN" not in os.environ:
            os.environ["DISTLAB_TORCHRUN_PID"] = str(os.getpid())
        return launch_agent(*args, **kwargs)

    api.launch_agent = launch_as_launcher  # type: ignore[attr-defined]


def _identify_under_torchrun() -> None:
    environ = os.environ
    if environ.get("DISTLAB_TORCHRUN_PID") == str(os.getppid()) and "TORCHELASTIC_RUN_ID" in environ:
        channel.send("identified", **torchrun_identity())


def torchrun_identity() -> dict[str, object]:
    numbers = {"rank": "RANK", "local_rank": "LOCAL_RANK", "world": "WORLD_SIZE"}
    return {"role": "rank", **{field: int(os.environ[name]) for field, name in numbers.items()}}


def _run_users_sitecustomize() -> None:
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder

    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != "/.distlab/lib"])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)

"""Sets the probe up in a new Python process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

from distlab.probe import (
    caught,
    channel,
    deepspeed_on_cpu,
    exceptions,
    exchanges,
    jax_processes,
    large_imports,
    lookups,
    mappings,
    own_opens,
    reads,
    versions,
)
from distlab.probe.patching import Owner, after_call, before_call, guarded, when_imported
from distlab.probe.torch import process_group, shared_batches
from distlab.probe.warm import stand_in
from distlab.protocol import events
from distlab.protocol.probe_channel import SETTINGS_IN_SOURCE, read_probe
from distlab.protocol.reports import Output
from distlab.protocol.ssh import FIRST_RANK
from distlab.protocol.stacks import STACK_FD, STACK_FILE, STACK_SIGNAL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from distlab.protocol.codes import Identity

_SIGNS_OF_A_LAUNCHER = ("SSH_CONNECTION", FIRST_RANK, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "CROSS_RANK")


def on_interpreter_start() -> None:
    mend_faked_sleep()
    if os.environ.get("DISTLAB_PROBE") != "off" and channel.in_lab():
        # Those launchers know a rank by its id, or talk to it over what it has inherited.
        if not any(name in os.environ for name in _SIGNS_OF_A_LAUNCHER):
            stand_in.hand_over_if_a_rank()
        install()
    _run_users_sitecustomize()


def install() -> None:
    built_in = {
        Owner("stacks"): _offer_stacks,
        # Before the output, or a slow agent would read a first line before it knew whose it is.
        Owner("torchrun", events.Identified): _follow_torchrun,
        Owner("output", Output): _take_own_output,
        Owner("exceptions", events.Raised): exceptions.install,
        Owner("lookups", events.Missed, events.LookedIn): lookups.install,
        Owner("caught", events.Caught, events.Quitting): caught.install,
        Owner("reads", events.FileRead, events.Raised): reads.install,
        Owner("own-opens"): own_opens.install,
        Owner("mappings"): mappings.install,
        Owner("exchanges", events.Exchanged): exchanges.install,
        Owner("process-group", *process_group.EVIDENCE): process_group.install,
        Owner("shared-batches"): shared_batches.install,
        Owner("jax", events.Joining, events.Joined): jax_processes.install,
        Owner("deepspeed"): deepspeed_on_cpu.install,
        Owner("large-imports"): large_imports.install,
        Owner("versions"): versions.install,
        Owner("debugger"): _route_breakpoints,
    }
    for owner, action in built_in.items():
        owner.run(action)
    names = [owner.probe for owner in built_in]
    for name, source, settings in map(read_probe, os.environ.get("DISTLAB_PROBES", "").split()):
        owner = Owner(name)
        owner.run(_install_optional, owner, source, settings)
        names.append(name)
    channel.emit(events.Probed(probes=names))


def _install_optional(owner: Owner, source: str, settings: dict[str, object]) -> None:
    """A probe is a module with `install`. One of the lab's own names the events that it supplies in `EVIDENCE`."""
    try:
        module = _load(source)
        owner.evidence = getattr(module, "EVIDENCE", ())
        module.install(**getattr(module, SETTINGS_IN_SOURCE, settings))
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from None


def _load(source: str) -> Any:
    if source.startswith("/"):
        # Under a name of its own, so that it hides no module of the job's.
        name = f"distlab_probe_{os.path.basename(source).partition('.')[0]}"
        module = sys.modules[name] = type(sys)(name)
        module.__file__ = source
        with open(source, "rb") as file:
            exec(compile(file.read(), source, "exec", dont_inherit=True), vars(module))
        return module
    __import__(source)
    return sys.modules[source]


def _take_own_output() -> None:
    if any(name in os.environ for name in _SIGNS_OF_A_LAUNCHER):
        from distlab.probe import launched_rank

        launched_rank.install()
    channel.say_hello()
    os.register_at_fork(after_in_child=guarded(channel.say_hello))


def mend_faked_sleep() -> None:
    """From Python 3.11 `time.sleep` waits for a monotonic deadline, which libfaketime 0.9.10 turns into EINVAL."""
    if "FAKETIME" not in os.environ:
        return
    import select
    import time

    def sleep(seconds: float, /) -> None:
        select.select((), (), (), seconds)

    time.sleep = sleep  # type: ignore[assignment]


def _offer_stacks() -> None:
    fd = os.open(STACK_FILE, os.O_WRONLY | os.O_APPEND)
    try:
        os.dup2(fd, STACK_FD, inheritable=False)
        faulthandler.register(STACK_SIGNAL, STACK_FD, all_threads=False)
    except OSError:
        pass
    finally:
        os.close(fd)
    after_call(_signal, "signal", _keep_offering_stacks)


def _keep_offering_stacks(_: object, number: int, handler: object) -> None:
    """Lightning puts each signal's handler back as Python knew it, and Python does not know of this one."""
    if number == STACK_SIGNAL and handler == _signal.SIG_DFL:
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.register(STACK_SIGNAL, STACK_FD, all_threads=False)


def _route_breakpoints() -> None:
    """Ray points PYTHONBREAKPOINT at its own debugger, and `pdb.set_trace()` would read from /dev/null."""

    def stop(*_: object, header: str | None = None, **__: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            from distlab.probe.debugger import attach

            attach(header=header, frame=sys._getframe(1))

    if os.environ.get("PYTHONBREAKPOINT") == "distlab.probe.debugger.attach":
        sys.breakpointhook = stop
        when_imported("pdb", lambda pdb: setattr(pdb, "set_trace", stop))


def _follow_torchrun() -> None:
    environ = os.environ
    if environ.get("DISTLAB_TORCHRUN_PID") == str(os.getppid()) and "TORCHELASTIC_RUN_ID" in environ:
        environ.pop(FIRST_RANK, None)
        channel.emit(events.Identified(**torchrun_identity()))
    when_imported("torch.distributed.launcher.api", lambda api: before_call(api, "launch_agent", _become_launcher))


def _become_launcher(*_: object, **__: object) -> None:
    """A torchrun that the job starts itself is a launcher too, and its children are the ranks."""
    channel.emit(events.Identified(role="launcher"))
    if "DISTLAB_OWN_TORCHRUN" not in os.environ:
        os.environ["DISTLAB_TORCHRUN_PID"] = str(os.getpid())


def torchrun_identity() -> Identity:
    rank, local_rank, world = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    return {"role": "rank", "rank": rank, "local_rank": local_rank, "world": world}


def _run_users_sitecustomize() -> None:
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder

    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != "/.distlab/lib"])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)

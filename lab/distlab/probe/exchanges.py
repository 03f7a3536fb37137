"""Reports the messages that can put one rank's work before another's. Collectives are known from torch itself."""

from __future__ import annotations

import _socket
import os
import sys

from distlab.probe import channel
from distlab.probe.patching import after_call, before_call, guarded, hide_frame, when_imported
from distlab.protocol.events import Exchanged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from distlab.protocol.codes import Way

STORE, POINT_TO_POINT = "store", "point to point"
MOST_PER_PROCESS = 20_000
_TALK_IN_NATIVE_CODE = ("mpi4py.MPI", "zmq", "ray", "hivemind", "horovod", "jax")

_reported = 0
_has_posted_a_receive = False


def install() -> None:
    when_imported("socket", _patch_sockets)
    when_imported("multiprocessing.connection", _patch_pipes)
    when_imported("multiprocessing.synchronize", _patch_semaphores)
    when_imported("torch.distributed.distributed_c10d", _patch_torch)
    when_imported("torch.distributed.rpc", _patch_rpc)
    for library in _TALK_IN_NATIVE_CODE:
        when_imported(library, lambda module: report(module.__name__, "unseen"))


def report(name: str | None, way: Way) -> None:
    global _reported
    if name is not None and _reported <= MOST_PER_PROCESS:
        _reported += 1
        channel.emit(Exchanged(channel=name, way=way if _reported <= MOST_PER_PROCESS else "unseen"))


def _watch(holder: Any, sending: str, receiving: str, name_of: Callable[..., str | None]) -> None:
    """Has some methods report before they send, and others once they have received."""
    tell = guarded(lambda way, *args: report(name_of(*args), way))
    for method in {*sending.split(), *receiving.split()}:
        if hasattr(holder, method):
            original = getattr(holder, method)
            setattr(holder, method, _reporting(original, method in sending.split(), method in receiving.split(), tell))


def _reporting(original: Any, sends: bool, receives: bool, tell: Callable[..., object]) -> Any:
    def exchange(*args: Any, **kwargs: Any) -> Any:
        if sends:
            tell("sent", *args)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if receives:
            tell("received", *args)
        return result

    exchange.__name__, exchange.__doc__ = original.__name__, original.__doc__
    exchange.__wrapped__ = original  # type: ignore[attr-defined]
    return exchange


def _patch_sockets(socket: Any) -> None:
    _watch(socket.socket, "send sendall sendto sendmsg shutdown close", "recv recv_into recvfrom recvmsg", _connection)


def _connection(socket: Any, *_: object) -> str | None:
    """Local sockets have no name here: the probe's own and asyncio's would far outnumber the ranks'."""
    if _reported > MOST_PER_PROCESS or socket.family not in (_socket.AF_INET, _socket.AF_INET6):
        return None
    if socket.type != _socket.SOCK_STREAM:
        return "datagrams"
    try:
        ends = (socket.getsockname(), socket.getpeername())
    except OSError:
        return None
    return " ".join(sorted(f"{end[0].removeprefix('::ffff:')}:{end[1]}" for end in ends))


def _within_node(*_: object) -> str | None:
    """Only ranks that `multiprocessing` started share its objects. A DataLoader's traffic stays within one rank."""
    parent = sys.modules["multiprocessing.process"].parent_process()
    data = sys.modules.get("torch.utils.data")
    return f"multiprocessing on {os.uname().nodename}" if parent and not (data and data.get_worker_info()) else None


def _patch_pipes(connection: Any) -> None:
    _watch(connection._ConnectionBase, "send send_bytes", "recv recv_bytes", _within_node)


def _patch_semaphores(synchronize: Any) -> None:
    _watch(synchronize.Barrier, "wait", "wait", _within_node)
    _watch(synchronize.Event, "set", "wait is_set", _within_node)
    _watch(synchronize.SemLock, "__exit__", "__enter__", _within_node)
    # Each lock gets these two as attributes of its own.
    after_call(synchronize.SemLock, "_make_methods", lambda _, lock: _watch(lock, "release", "acquire", _within_node))


def _patch_torch(c10d: Any) -> None:
    """The calls that wait are wrapped in `process_group`, where the observer looks for them."""
    from distlab.probe.torch import group_calls

    native = sys.modules["torch"]._C._distributed_c10d
    _watch(native.Store, "set add append compare_set multi_set", "add check compare_set multi_get", lambda *_: STORE)
    group_calls.listen(["send"], guarded(lambda *_: report(POINT_TO_POINT, "sent")))
    group_calls.listen(group_calls.RECEIVES, _expect_a_message)


def _expect_a_message(*_: object) -> None:
    global _has_posted_a_receive
    _has_posted_a_receive = True


def after_work() -> None:
    """The work that a process has waited for may have been a receive."""
    if _has_posted_a_receive:
        report(POINT_TO_POINT, "received")


def _patch_rpc(rpc: Any) -> None:
    if hasattr(rpc, "init_rpc"):
        before_call(rpc, "init_rpc", lambda *_, **__: report("rpc", "unseen"))

"""Reports how a process meets its peers through `torch.distributed`."""

from __future__ import annotations

import os

from distlab.probe import channel
from distlab.probe.patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from distlab.probe.torch.observer import Observer

_observers: dict[int, Observer] = {}


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _patch)


def _observer() -> Observer:
    """This process's own. A fork inherits no thread, and starts another only if it joins a group."""
    if os.getpid() not in _observers:
        from distlab.probe.torch.observer import Observer

        _observers[os.getpid()] = Observer()
    return _observers[os.getpid()]


def _patch(c10d: Any) -> None:
    import functools
    import sys

    native = sys.modules["torch"]._C._distributed_c10d
    package = sys.modules["torch.distributed"]

    def wrap(owner: Any, name: str, around: Any) -> None:
        original = getattr(owner, name, None)
        if original is not None:
            wrapper = functools.wraps(original)(around(original))
            setattr(owner, name, wrapper)
            if owner is c10d and getattr(package, name, None) is original:
                setattr(package, name, wrapper)

    wrap(c10d, "init_process_group", _around_init)
    wrap(c10d, "_new_process_group_helper", _around_new_group)
    wrap(c10d, "destroy_process_group", _around_destroy)
    wrap(native.TCPStore, "__init__", _around_store)
    for name in ("get", "wait"):
        wrap(native.Store, name, _around_store_wait)
    wrap(native.Work, "wait", _around_work_wait)


def _number(given: Any, variable: str) -> int | None:
    try:
        return int(given if given is not None and given >= 0 else os.environ[variable])
    except (KeyError, ValueError, TypeError):
        return None


def _around_init(original: Any) -> Any:
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        import sys

        given = {
            **dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args, strict=False)),
            **kwargs,
        }
        rank, world = _number(given.get("rank"), "RANK"), _number(given.get("world_size"), "WORLD_SIZE")
        _observer().follow_this_thread()
        if rank is not None and world is not None:
            _say_joining(rank, world)
        result = original(*args, **kwargs)
        distributed = sys.modules["torch.distributed"]
        if (rank, world) != (distributed.get_rank(), distributed.get_world_size()):
            rank, world = distributed.get_rank(), distributed.get_world_size()
            _say_joining(rank, world)
        channel.send("joined", rank=rank, world=world, backend=str(distributed.get_backend()))
        return result

    return init_process_group


def _say_joining(rank: int, world: int) -> None:
    stack = channel.trim_stack(channel.stack_of())
    channel.send("joining", rank=rank, world=world, local_rank=_number(None, "LOCAL_RANK"), stack=stack)


def _around_new_group(original: Any) -> Any:
    def new_group(*args: Any, **kwargs: Any) -> Any:
        with _observer().learning_payload_sockets():
            return original(*args, **kwargs)

    return new_group


def _around_destroy(original: Any) -> Any:
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        _observer().collectives.report()
        _observer().let_workers_rest()
        return original(*args, **kwargs)

    return destroy_process_group


def _around_store(original: Any) -> Any:
    def open_store(store: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)), **kwargs}
        if isinstance(given.get("port"), int):
            _observer()
            channel.send(
                "rendezvous",
                host=str(given.get("host_name")),
                port=int(given["port"]),
                server=bool(given.get("is_master")),
                stack=channel.trim_stack(channel.stack_of()),
            )
        return original(store, *args, **kwargs)

    return open_store


# These two exist to put a frame on the stack. A wait in C++ would look like the caller's own code running.


def _around_store_wait(original: Any) -> Any:
    def store_wait(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if observer := _observers.get(os.getpid()):
                observer.store_waits_ended += 1

    return store_wait


def _around_work_wait(original: Any) -> Any:
    def wait(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    return wait

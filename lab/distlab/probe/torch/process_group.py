"""Reports how a process meets its peers through `torch.distributed`."""

from __future__ import annotations

import os
import sys
import time

from distlab.probe import caught, channel, exchanges
from distlab.probe.channel import current_stack
from distlab.probe.patching import guarded, uncompiled, when_imported
from distlab.protocol.events import Collective, GroupEntered, GroupFormed, Joined, Joining, Rendezvous, Stack
from distlab.protocol.stacks import trim_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from distlab.probe.torch.observer import Observer

EVIDENCE = (Joining, Joined, Collective, GroupEntered)

_observers: dict[int, Observer] = {}


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _patch)


def _observer() -> Observer:
    """This process's own. A fork inherits no thread, and starts another only if it joins a group."""
    if os.getpid() not in _observers:
        from distlab.probe.torch.observer import Observer

        _observers[os.getpid()] = Observer()
    return _observers[os.getpid()]


def observer_if_started() -> Observer | None:
    return _observers.get(os.getpid())


def _patch(c10d: Any) -> None:
    import functools

    from distlab.probe.torch import group_calls

    torch = sys.modules["torch"]
    native = torch._C._distributed_c10d
    package = sys.modules["torch.distributed"]

    def wrap(owner: Any, name: str, around: Any) -> None:
        original = getattr(owner, name, None)
        if original is not None:
            wrapper = functools.wraps(original)(around(original))
            setattr(owner, name, wrapper)
            if owner is c10d and getattr(package, name, None) is original:
                setattr(package, name, wrapper)

    for name in ("init_process_group", "_new_process_group_helper", "destroy_process_group"):
        getattr(c10d, name)  # A torch without one of these cannot be followed, and the error says so.
    wrap(c10d, "init_process_group", _around_init)
    wrap(c10d, "_new_process_group_helper", _around_new_group)
    wrap(c10d, "destroy_process_group", _around_destroy)
    wrap(native.TCPStore, "__init__", _around_store)
    for name in ("get", "wait"):
        wrap(native.Store, name, _around_store_wait)
    for name, around in group_calls.wrappers(observer_if_started):
        wrap(native.ProcessGroup, name, around)
    wrap(native.Work, "wait", lambda original: uncompiled(_around_work_wait(original)))
    wrap(torch._C.Future, "wait", _around_future_wait)
    # These wait for their peers in C++, with no `Work` that Python sees.
    wrap(native.ProcessGroup, "monitored_barrier", _around_native_wait)
    wrap(native.ProcessGroup, "monitored_barrier", _around_monitored_barrier)
    wrap(package, "_broadcast_coalesced", _around_native_wait)
    when_imported("torch.autograd", lambda autograd: wrap(autograd, "_engine_run_backward", _around_native_wait))


def _number(given: Any, variable: str) -> int | None:
    try:
        return int(given if given is not None and given >= 0 else os.environ[variable])
    except (KeyError, ValueError, TypeError):
        return None


def _around_init(original: Any) -> Any:
    before, after = guarded(_before_joining), guarded(_after_joining)

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        claimed = before(args, kwargs)
        result = original(*args, **kwargs)
        after(claimed)
        return result

    return init_process_group


def _before_joining(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int | None, int | None]:
    given = {**dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args, strict=False)), **kwargs}
    rank, world = _number(given.get("rank"), "RANK"), _number(given.get("world_size"), "WORLD_SIZE")
    _observer().follow_this_thread()
    if rank is not None and world is not None:
        _say_joining(rank, world)
    return rank, world


def _after_joining(claimed: tuple[int | None, int | None] | None) -> None:
    distributed = sys.modules["torch.distributed"]
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if claimed != (rank, world):
        _say_joining(rank, world)
    channel.emit(Joined(rank=rank, world=world, backend=str(distributed.get_backend())))


def _jobs_stack() -> Stack:
    return trim_stack(current_stack())


def _say_joining(rank: int, world: int) -> None:
    channel.emit(Joining(rank=rank, world=world, local_rank=_number(None, "LOCAL_RANK"), stack=_jobs_stack()))


def _around_new_group(original: Any) -> Any:
    observer_if_any, report = guarded(_observer), guarded(_report_group)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        if (observer := observer_if_any()) is None:
            return original(*args, **kwargs)
        observer.note_timeout(kwargs.get("timeout"))
        with observer.traffic.learning_sockets():
            result = original(*args, **kwargs)
        report(args, kwargs)
        return result

    return new_group


def _report_group(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    names = ("group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if (place := given.get("group_rank")) is None or place < 0 or "group_name" not in given:
        return
    name = str(given["group_name"])
    ranks = [int(rank) for rank in given.get("global_ranks_in_group") or range(given["group_size"])]
    if place == 0:
        channel.emit(GroupFormed(group=name, ranks=ranks))
    if (backend := str(given.get("backend"))) != "fake":
        _observer().collectives.enter(name, ranks, int(place), backend, _address_of(given.get("store")))


def _address_of(store: Any) -> str:
    """Ranks may know its host by different names."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", None) or os.path.basename(getattr(store, "path", "")))


def _around_destroy(original: Any) -> Any:
    @guarded
    def wind_down(group: Any = None) -> None:
        from distlab.probe.torch.observer import let_workers_rest

        caught.report_handled()
        _observer().collectives.leave(None if group is sys.modules["torch.distributed"].group.WORLD else group)
        let_workers_rest()

    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        wind_down(args[0] if args else kwargs.get("group"))
        return original(*args, **kwargs)

    return destroy_process_group


def _around_store(original: Any) -> Any:
    @guarded
    def report(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master", "timeout"), args, strict=False)), **kwargs}
        if isinstance(given.get("port"), int):
            _observer()
            host, is_server = str(given.get("host_name")), bool(given.get("is_master"))
            channel.emit(Rendezvous(host=host, port=int(given["port"]), server=is_server, stack=_jobs_stack()))
            is_labs_start = "distlab.probe.warm.program" in sys.modules or "DISTLAB_OWN_TORCHRUN" in os.environ
            if not is_server and is_labs_start:
                from distlab.probe.torch.store_knock import wait_for_listener

                wait_for_listener(host, int(given["port"]), given.get("timeout"))

    def open_store(store: Any, *args: Any, **kwargs: Any) -> Any:
        report(args, kwargs)
        return original(store, *args, **kwargs)

    return open_store


# These exist to put a frame on the stack. A wait in C++ would look like the caller's own code running.


def _around_store_wait(original: Any) -> Any:
    report = guarded(exchanges.report)

    def store_wait(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            report(exchanges.STORE, "received")
            if observer := observer_if_started():
                observer.store_waits_ended += 1

    return store_wait


def _around_work_wait(original: Any) -> Any:
    tell, after = guarded(_report_failed_call), guarded(_after_work)

    def wait(*args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            tell(error, time.monotonic() - began)
            raise
        finally:
            after()

    return wait


def _after_work() -> None:
    exchanges.after_work()
    if observer := observer_if_started():
        observer.collectives.keep_up()


def _around_future_wait(original: Any) -> Any:
    return _named("future_wait", _around_work_wait(original))


def _around_native_wait(original: Any) -> Any:
    return _named("wrapper", _around_work_wait(original))


def _around_monitored_barrier(original: Any) -> Any:
    """It is made of sends and receives, which torch does not record as a collective."""
    report = guarded(exchanges.report)

    def monitored_barrier(*args: Any, **kwargs: Any) -> Any:
        report(exchanges.POINT_TO_POINT, "sent")
        result = original(*args, **kwargs)
        report(exchanges.POINT_TO_POINT, "received")
        return result

    return monitored_barrier


def _named(name: str, function: Any) -> Any:
    """The observer tells calls apart by the names of their frames."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def _report_failed_call(error: RuntimeError, waited_s: float) -> None:
    """The job may swallow it, and exit with 0."""
    if observer_if_started():
        caught.report(error, "call", waited_s)

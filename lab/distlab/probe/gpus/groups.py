"""NCCL groups are gloo groups that answer to NCCL's name and keep its rule of one rank per GPU."""

from __future__ import annotations

import inspect
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from distlab.probe.gpus import nccl_works
from distlab.probe.gpus.devices import CPU, node
from distlab.probe.gpus.patching import Function, job_is_asking, returning, wrap

_NCCL_VERSION = (2, 27, 0)

_is_alone: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""The NCCL groups, and whether each has no other backend for tensors on the CPU."""
_unclaimed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The stores of the groups in which this rank has yet to claim a GPU."""
_connected: weakref.WeakSet[Any] = weakref.WeakSet()


class _World:
    has_a_device = False
    """Whether the default group was given a `device_id`, with which NCCL connects at once."""


def is_nccl(group: Any) -> bool:
    return group in _is_alone


def is_nccl_alone(group: Any) -> bool:
    return _is_alone.get(group, False)


def has_yet_to_connect(group: Any) -> bool:
    """NCCL then waits for all of the group's ranks within the call, even in one that is asynchronous."""
    if _World.has_a_device or group in _connected or not is_nccl_alone(group):
        return False
    _connected.add(group)
    # DDP's calls, and others from C++, may have come first.
    calls_made = getattr(group, "_get_sequence_number_for_group", None)
    return calls_made is not None and calls_made() == 0


def claim_only_gpu(group: Any) -> None:
    if _unclaimed:
        claim_gpu(group, node.only_gpu(), tensors_are_on_gpu=False)


def claim_gpu(group: Any, index: int | None, tensors_are_on_gpu: bool = True) -> None:
    """Raises as NCCL does if another rank of the group has claimed the GPU. It waits for nobody."""
    if index is None or group not in _unclaimed:
        return
    if not (tensors_are_on_gpu or is_nccl_alone(group)):
        return
    store = _unclaimed[group]
    host, number = os.uname().nodename, node.visible()[node.index(index)]
    key, mine, expected = f"distlab/gpu/{host}/{number}", f"{os.getpid()} {group.rank()}", ""
    while (holder := store.compare_set(key, expected, mine).decode()) != mine:
        pid, rank = holder.split()
        # A launcher's store outlives an attempt, and the claims of its ranks.
        if int(pid) != os.getpid() and os.path.exists(f"/proc/{pid}"):
            first, second = sorted((int(rank), group.rank()))
            raise dist.DistBackendError(
                "NCCL error: invalid usage. ncclInvalidUsage: Duplicate GPU detected : "
                f"rank {first} and rank {second} both on CUDA device {number} of {host}"
            )
        expected = holder
    del _unclaimed[group]


def _new_group(original: Function) -> Function:
    def new_group(size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.pop("device_id", None)
        bound = node.place(device)
        if not dist.is_initialized():
            _World.has_a_device = device is not None
        parts = [part.rpartition(":")[2] for part in str(backend).lower().split(",")]
        if not {"nccl", "undefined"} & set(parts):
            return original(size, rank, ranks, backend, *args, **kwargs)
        for name in kwargs.keys() & {"backend_options", "pg_options"}:
            kwargs[name] = None
        group, store = original(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
        if store is not None:
            world = dist.distributed_c10d._world
            world.pg_map[group] = (backend, world.pg_map[group][1])
            world.pg_backend_config[group] = str(backend) if ":" in backend else "cuda:nccl"
            _unclaimed[group], _is_alone[group] = store, parts == ["nccl"]
            nccl_works.forget(group)
            claim_gpu(group, bound)
            if device is not None:
                _connected.add(group)
        return group, store

    return new_group


def _barrier(original: Function) -> Function:
    def barrier(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Without `device_ids` NCCL guesses a GPU from the rank, so that tells nothing.
        if (options := kwargs.get("opts")) is not None and options.device_ids:
            claim_gpu(self, options.device_ids[0], tensors_are_on_gpu=False)
            options.device_ids, options.device = [], CPU
        work = original(self, *args, **kwargs)
        return nccl_works.in_order(self, work) if is_nccl(self) else work

    return barrier


def _splitting(original: Function) -> Function:
    """All of the parent's ranks call it, so they count alike. Only the members of a part meet."""
    splits: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    has_a_word_for_none = "NON_GROUP_MEMBER" in inspect.unwrap(original).__code__.co_names

    def split_group(parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, *_: Any, **__: Any) -> Any:
        c10d, parent = dist.distributed_c10d, parent_pg or dist.group.WORLD
        if not _World.has_a_device:
            raise RuntimeError("No device associated with the default pg, not safe to split any process groups")
        splits[parent] = splits.get(parent, 0) + 1
        if (part := next((list(each) for each in split_ranks if parent.rank() in each), None)) is None:
            return dist.GroupMember.NON_GROUP_MEMBER if has_a_word_for_none else None
        ranks = [dist.get_global_rank(parent, each) for each in part]
        name = f"{parent.group_name}:split:{splits[parent]}:{ranks[0]}"
        arguments = (len(part), part.index(parent.rank()), ranks, dist.get_backend(parent), c10d._get_default_store())
        group, _store = c10d._new_process_group_helper(*arguments, name, timeout=timeout or c10d.default_pg_timeout)
        c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
        return group

    return split_group


def _mesh_on_cpu(original: Function) -> Function:
    def init(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        # A mesh chooses the rank's GPU if the job has not. FSDP's default mesh arrives here as "cpu".
        visible = len(node.visible())
        if not node.initialized and visible:
            rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
            index = int(os.environ.get("LOCAL_RANK", rank % visible))
            if device_type == "cuda":
                node.choose(index)
            elif index < visible:
                node.thread.chosen = index
        original(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return init


def install() -> None:
    if not dist.is_available():
        return
    wrap(dist.distributed_c10d, "_new_process_group_helper")(_new_group)
    wrap(dist.ProcessGroup, "barrier")(_barrier)
    wrap(dist, "split_group")(_splitting)
    wrap(dist.device_mesh.DeviceMesh, "__init__")(_mesh_on_cpu)
    if not dist.is_nccl_available():
        dist.is_nccl_available = lambda: job_is_asking()
        torch.cuda.nccl.version = returning(_NCCL_VERSION)

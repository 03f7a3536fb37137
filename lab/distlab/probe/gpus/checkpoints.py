"""Tells which checkpoints hold tensors of a GPU, and who loads one with no `map_location`.

The files themselves say "cpu", so that they still open on a machine without GPUs.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from functools import partial
from typing import Any

import torch

from distlab.probe import channel
from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import Function, wrap
from distlab.probe.gpus.residence import gpu_of
from distlab.probe.patching import guarded, hide_frame, unnoticed
from distlab.protocol.events import LoadedUnmapped, SavedFromGpu
from distlab.protocol.stacks import trim_stack


class _Thread(threading.local):
    gpu: int | None = None
    """That of a tensor in the checkpoint which is being saved or loaded."""


_thread = _Thread()
_loads = Counter[str]()
# A data set may load each sample so.
_LOADS_TOLD_OF_A_LINE = 8


def _tag(storage: Any) -> None:
    if (gpu := gpu_of(storage)) is not None:
        _thread.gpu = gpu


def _restore(storage: Any, location: str) -> Any:
    if (gpu := node.place(location)) is None:
        return None
    _thread.gpu = gpu
    return storage


def _fingerprint(file: Any) -> str | None:
    """It stays the same when the file is renamed."""
    if not isinstance(file, str | os.PathLike) or not os.access(file, os.F_OK):
        return None
    status = os.stat(file)
    return f"{status.st_size} {status.st_mtime_ns}"


def _after_saving(obj: Any, f: Any, *_: Any, **__: Any) -> None:
    if _thread.gpu is not None and (fingerprint := _fingerprint(f)):
        channel.emit(SavedFromGpu(fingerprint=fingerprint, gpu=_thread.gpu))


def _after_loading(f: Any, map_location: Any = None, *_: Any, **__: Any) -> None:
    # What a real GPU has saved makes this process use a second one, so the chosen one comes first.
    own = node.only_gpu() if node.used and node.thread.chosen is None else node.thread.chosen
    if map_location is not None or own is None or len(node.visible()) < 2:
        return
    stack = trim_stack(channel.current_stack())
    _loads[repr(stack)] += 1
    if _loads[repr(stack)] <= _LOADS_TOLD_OF_A_LINE and (fingerprint := _fingerprint(f)):
        channel.emit(LoadedUnmapped(fingerprint=fingerprint, own_gpu=own, stored_gpu=_thread.gpu, stack=stack))


def _followed_by(hook: Function, original: Function) -> Function:
    hook = guarded(hook)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _thread.gpu = None
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        hook(*args, **kwargs)
        return result

    return unnoticed(wrapper)


def install() -> None:
    # Ahead of torch's own entries for the CPU and for CUDA, which have the priorities 10 and 20.
    torch.serialization.register_package(5, _tag, _restore)
    for name, hook in {"save": _after_saving, "load": _after_loading}.items():
        wrap(torch.serialization, name)(partial(_followed_by, hook))
        setattr(torch, name, getattr(torch.serialization, name))

"""Has a DataLoader's workers put their batches in shared memory without a stop for the tracer.

torch makes a file in /dev/shm for each tensor and removes its name at once, and the filter cannot read a path. A file
that never has a name takes the same room there. If one cannot be made, torch tries as usual and raises its own error.
"""

from __future__ import annotations

import os
import sys

from distlab.probe.patching import before_call, guarded, hide_frame, raise_if_the_jobs, when_imported
from distlab.protocol.probe_channel import UNTRAPPED_MODE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_is_patched = False


def install() -> None:
    when_imported("torch.utils.data._utils.worker", lambda module: before_call(module.WorkerInfo, "__init__", _patch))


def _is_traced() -> bool:
    with open("/proc/self/status", "rb") as file:
        return b"\nTracerPid:\t0\n" not in file.read()


def _patch(*_: object, **__: object) -> None:
    global _is_patched
    if _is_patched or not _is_traced():
        return
    _is_patched = True
    module = sys.modules["torch.storage"]
    kind = module.UntypedStorage
    named_storage = kind._new_using_fd_cpu

    @guarded
    def nameless_storage(size: int) -> Any:
        try:
            fd = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, UNTRAPPED_MODE | 0o600)
            try:
                os.posix_fallocate(fd, 0, size)
                return kind._new_shared_fd_cpu(fd, size)
            finally:
                os.close(fd)
        except (OSError, RuntimeError) as error:
            raise_if_the_jobs(error)
            return None

    def move_to_shared_memory(storage: Any) -> None:
        if storage.device.type == "cpu" and not storage.is_shared():
            if (shared := nameless_storage(storage.nbytes())) is not None:
                storage._swap_data_ptr_(shared.copy_(storage))

    def _new_using_fd_cpu(size: int) -> Any:
        storage = nameless_storage(size)
        try:
            return named_storage(size) if storage is None else storage
        except BaseException as error:
            hide_frame(error)
            raise

    kind._new_using_fd_cpu = staticmethod(_new_using_fd_cpu)
    # The default `collate_fn` stacks tensors in shared memory. What another returns is moved there as it is sent.
    if hasattr(kind, "_swap_data_ptr_"):
        before_call(kind, "_share_fd_cpu_", module._share_memory_lock_protected(move_to_shared_memory))

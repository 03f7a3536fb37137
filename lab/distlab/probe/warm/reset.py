"""Undoes what forks of one interpreter have in common, and separate processes would not."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from distlab.probe.warm import shared_locks
from distlab.probe.warm.known_libraries import MENDS


def reset_process(environment: dict[str, str]) -> None:
    threads_before = os.environ.get("OMP_NUM_THREADS")
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    reset_modules(sys.modules)
    shared_locks.renew()
    if (threads := environment.get("OMP_NUM_THREADS", "")) != threads_before and threads.isdigit():
        _set_thread_counts(int(threads))


def reset_modules(modules: Mapping[str, Any]) -> None:
    for name, reset in _RESETS.items():
        if name in modules:
            # Another release of a library may lack the part that is reset.
            with contextlib.suppress(AttributeError):
                reset(modules[name])


def _reset_torch(torch: Any) -> None:
    torch.default_generator.seed()
    if torch.distributed.is_available():
        torch.distributed.set_debug_level_from_env()


def _reset_multiprocessing(process: Any) -> None:
    process.current_process().authkey = os.urandom(32)
    process.ORIGINAL_DIR = os.getcwd()


def _set_thread_counts(count: int) -> None:
    # MKL, and so torch, and OpenBLAS all stop at the number of cores when they read the variable.
    count = max(1, min(count, len(os.sched_getaffinity(0))))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)
    with open("/proc/self/maps") as maps:
        libraries = {line.split(maxsplit=5)[-1].strip() for line in maps if "openblas" in line}
    for library in map(ctypes.CDLL, libraries):
        for name in ("openblas_set_num_threads", "scipy_openblas_set_num_threads"):
            for suffix in ("", "64_"):
                if set_threads := getattr(library, name + suffix, None):
                    set_threads(count)


# Python's own `random` reseeds itself in every fork.
_RESETS: dict[str, Any] = {
    "torch": _reset_torch,
    "numpy.random": lambda random: random.seed(),
    "multiprocessing.process": _reset_multiprocessing,
    "tempfile": lambda tempfile: setattr(tempfile, "tempdir", None),
    "platform": lambda platform: setattr(platform, "_uname_cache", None),
    "uuid": lambda uuid: setattr(uuid, "_node", None),
    **MENDS,
}

"""How the simulation replaces torch's functions, and how it tells who is calling them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

# These decide something for the job, so they must see the GPUs that it sees.
_ON_THE_JOBS_BEHALF = frozenset(
    {
        "torch.cuda.amp.common",
        "torch.distributed.checkpoint._experimental.staging",
        "torch.distributed.checkpoint._state_dict_stager",
        "torch.distributed.checkpoint.staging",
        "torch.distributed.run",
        "torch.random",
    }
)
_FUNCTIONS_ON_THE_JOBS_BEHALF = frozenset({"init_process_group", "new_subgroups", "num_devices_per_host"})


def job_is_asking() -> bool:
    """Whether the caller's caller is to be told of GPUs. torch itself is not, so it takes its CPU paths."""
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__") or ""
    if module.partition(".")[0] not in ("torch", "triton"):
        return True
    return module in _ON_THE_JOBS_BEHALF or frame.f_code.co_name in _FUNCTIONS_ON_THE_JOBS_BEHALF


def wrap(owner: Any, name: str) -> Callable[[Callable[[Function], Function]], None]:
    """Decorates a function that makes `owner.name` anew from the original, if this torch has one."""

    def replace(make: Callable[[Function], Function]) -> None:
        if (original := getattr(owner, name, None)) is not None:
            wrapper = functools.update_wrapper(make(original), original)
            # pickle finds a function by its name.
            wrapper.__qualname__ = f"{owner.__name__}.{name}" if isinstance(owner, type) else name
            setattr(owner, name, wrapper)

    return replace


def provide(package: Any, **replacements: Any) -> None:
    """Replaces names in `torch.cuda` or `torch.accelerator`, and in the submodules that define them."""
    if package is None:
        return
    for name, replacement in replacements.items():
        home = getattr(getattr(package, name, None), "__module__", None) or ""
        if home.startswith(package.__name__) and home in sys.modules:
            setattr(sys.modules[home], name, replacement)
        setattr(package, name, replacement)


def returning(value: Any = None) -> Function:
    return lambda *args, **kwargs: value


accelerator = getattr(torch, "accelerator", None)
"""None before torch 2.6."""

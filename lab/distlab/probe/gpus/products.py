"""Matrix products with an `out_dtype`, which torch has only for GPUs."""

from __future__ import annotations

import functools
from typing import Any

import torch

from distlab.probe.gpus.patching import Function
from distlab.probe.torch.dispatch import library


def _widened(product: Function, *arguments: Any, out: Any = None, **factors: Any) -> Any:
    *matrices, dtype = arguments
    result = product(*(each.float() for each in matrices), **factors).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def install() -> None:
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        packet = getattr(torch.ops.aten, name)
        for form in {"dtype", "dtype_out"} & set(packet.overloads()):
            if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}.{form}", "CPU"):
                library("aten").impl(f"{name}.{form}", functools.partial(_widened, packet.default), "CPU")

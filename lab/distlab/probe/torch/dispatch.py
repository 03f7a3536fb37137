"""Steps into an operator inside torch's dispatcher, which calls from C++ pass through too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from distlab.probe.patching import uncompiled

# Every call passes this key, in inference mode too, and no operator of torch.distributed has a kernel for it.
_KEY = "BackendSelect"


@functools.cache
def library(namespace: str) -> Any:
    """Its kernels last only as long as it does."""
    return sys.modules["torch"].library.Library(namespace, "IMPL")


def intercept(namespace: str, name: str, around: Callable[..., Any]) -> None:
    """Has an operator call `around(itself, *arguments)`, if this torch has it."""
    torch = sys.modules["torch"]
    if (packet := getattr(getattr(torch.ops, namespace), name, None)) is None:
        return
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # An older `torch.compile` passes over this frame, and would compile those that it calls.
        compiler = set_compiler(None)
        try:
            return around(functools.partial(packet.default.redispatch, keys & below), *args, **kwargs)
        finally:
            set_compiler(compiler)

    library(namespace).impl(name, uncompiled(kernel), _KEY, with_keyset=True)

"""Names the block that has turned gradients off. Such a block may evaluate, or may prepare a training batch."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

import torch

from distlab.probe.gradients.draws import Block
from distlab.probe.patching import after_call, before_call

_ON_THE_WAY = ("torch.autograd.grad_mode", "distlab.", "contextlib")


class _State(threading.local):
    block: Block | None = None


_state = _State()


def install() -> None:
    for switch, name in ((torch.no_grad, "__enter__"), (torch.set_grad_enabled, "__init__")):
        before_call(switch, name, _on_switching)
        for each in (name, "__exit__"):
            after_call(switch, each, _on_switched)


def current() -> Block | None:
    """The outermost one. None if gradients are on, or if torch has turned them off for itself."""
    return None if torch.is_grad_enabled() else _state.block


def _on_switching(*args: Any, **kwargs: Any) -> None:
    if torch.is_grad_enabled():
        _state.block = _block_of(sys._getframe(1))


def _on_switched(*args: Any, **kwargs: Any) -> None:
    if torch.is_grad_enabled():
        _state.block = None


def _block_of(frame: FrameType) -> Block | None:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    module, code, line = frame.f_globals.get("__name__", ""), frame.f_code, frame.f_lineno
    if module == "torch.utils._contextlib":
        # A decorated function is one block, wherever it is called from.
        function: Any = frame.f_locals.get("func")
        if not hasattr(function, "__code__"):
            return None
        module, code, line = function.__module__ or "", function.__code__, function.__code__.co_firstlineno
    return None if module.startswith("torch.") else Block(code.co_filename, line)

"""Counts a process's optimizer steps. One that another optimizer takes within its own is not counted."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count as counter
from types import FrameType
from typing import Any

import torch

from distlab.probe.patching import before_call, when_imported
from distlab.probe.training import journal, tensors
from distlab.probe.training.hooking import OWNER, Attached, around, excuse_waits_for_gpus, shielded
from distlab.protocol.training import Step

# A short run is seen to its last step, however it ends.
_STEPS_SENT_AT_ONCE = 200
# Gradient norms may take this long at first, and then this share of the job's time.
_NORMS_ALLOWANCE_S, _NORMS_SHARE = 0.05, 0.005
# DeepSpeed's ZeRO calls the optimizer once for each group of parameters: its modules, classes and lists of groups.
_STEPPING_IN_PARTS = (
    ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer", "bit16_groups"),
    ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3", "fp16_groups"),
)

before_step: list[Callable[[Any], object]] = []
after_update: list[Callable[[Any], object]] = []
after_step: list[Callable[[Any], object]] = []
"""Each gets the optimizer. A listener guards itself, so that its failure is its own probe's.

A step that is taken in parts calls the first two for each part, and `after_step` once.
"""
optimizers = Attached[int]()
"""The living ones, with their numbers."""
_numbers = counter()


class _Progress:
    steps = 0
    last: Step | None = None
    began_at = math.inf
    spent_on_norms_s = 0.0
    has_parts_left = False
    norm: float | None = 0.0
    """Of the gradients in the parts of this step so far."""


def count() -> int:
    return _Progress.steps


def last() -> Step | None:
    return _Progress.last


@functools.cache
def install() -> None:
    OWNER.run(journal.install)
    OWNER.run(excuse_waits_for_gpus)
    OWNER.run(around, torch.optim.Optimizer, "add_param_group", lambda args, _: _meet(args[0]))
    for module, name, groups in _STEPPING_IN_PARTS:
        OWNER.run(when_imported, module, functools.partial(_watch_parts, name, groups))


def _watch_parts(name: str, groups: str, module: Any) -> None:
    def note(zero: Any, part: int, *_: object, **__: object) -> None:
        _Progress.has_parts_left = part + 1 < len(getattr(zero, groups))

    before_call(getattr(module, name), "_optimizer_step", note)


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])


def _meet(optimizer: Any) -> None:
    _watch_steps()
    if optimizers.get(optimizer) is None:
        optimizers[optimizer] = next(_numbers)


@functools.cache
def _watch_steps() -> None:
    """Waits for the first optimizer, which imports the compiler anyway."""
    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(_as_hook(_before))
    hooks.register_optimizer_step_post_hook(_as_hook(_after))


def _as_hook(action: Callable[[Any], None]) -> Any:
    """A compiled `optimizer.step` must leave its graph for the hook."""
    run = shielded(action)
    # This may be what imports the compiler, and that of torch 2.8 cannot be imported behind the shield.
    with torch._C._EnableTorchFunction():
        return torch.compiler.disable(lambda optimizer, *_: run(optimizer))


def _is_nested() -> bool:
    frame: FrameType | None = sys._getframe(1)
    steps = 0
    while frame is not None:
        steps += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename.endswith("/optim/optimizer.py")
        frame = frame.f_back
    return steps > 1


def _before(optimizer: Any) -> None:
    if tensors.is_eager() and not _is_nested():
        _meet(optimizer)
        for listener in before_step:
            listener(optimizer)


def _after(optimizer: Any) -> None:
    if not tensors.is_eager() or _is_nested():
        return
    for listener in after_update:
        listener(optimizer)
    norm = _gradient_norm(optimizer)
    norm = None if norm is None or _Progress.norm is None else math.hypot(norm, _Progress.norm)
    _Progress.norm = norm if _Progress.has_parts_left else 0.0
    if _Progress.has_parts_left:
        return
    _Progress.steps += 1
    rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
    _Progress.last = Step(
        number=_Progress.steps,
        time=time.monotonic(),
        site=journal.site(),
        optimizer=optimizers.get(optimizer) or 0,
        learning_rate=float(rate) if isinstance(rate, int | float) else None,
        gradient_norm=norm,
    )
    journal.write(_Progress.last)
    for listener in after_step:
        listener(optimizer)
    if _Progress.steps <= _STEPS_SENT_AT_ONCE:
        journal.flush()


def _gradient_norm(optimizer: Any) -> float | None:
    now, began = time.monotonic(), time.thread_time()
    _Progress.began_at = min(_Progress.began_at, now)
    if _Progress.spent_on_norms_s > _NORMS_ALLOWANCE_S + _NORMS_SHARE * (now - _Progress.began_at):
        return None
    gradients = (each.grad for each in parameters_of(optimizer) if each.is_leaf and each.grad is not None)
    parts = [each for each in map(tensors.readable, gradients) if each is not None and each.dtype in tensors.FLOATS]
    norm = math.sqrt(sum(map(tensors.sum_of_squares, parts))) if parts else None
    _Progress.spent_on_norms_s += time.thread_time() - began
    return norm

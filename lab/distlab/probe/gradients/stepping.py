"""Sketches the gradients of each optimizer step, and then undoes the step, so that all steps start from one place."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from distlab.probe import channel
from distlab.probe.gradients import operations, sketches
from distlab.probe.gradients.keeping import Keeper
from distlab.probe.gradients.serving import Server
from distlab.probe.patching import after_call, guarded, when_imported
from distlab.probe.training import calls, steps, tensors
from distlab.probe.training.hooking import Attached, around, shielded
from distlab.protocol.gradients import DATA_NAME, StepSketch
from distlab.protocol.stacks import trim_stack

# With the usual first scale, a loss scaler skips some steps, and their samples with them.
_LARGEST_LOSS_SCALE = 16.0


def _blank() -> StepSketch:
    return StepSketch(rank=0, world=1, pieces=[])


class Stepper:
    def __init__(self, dealer: Keeper | Server, steps_in_a_round: int, rounds: int) -> None:
        self._dealer, self._steps_in_a_round, self._last = dealer, steps_in_a_round, steps_in_a_round * rounds
        self._sketch = _blank()
        self._steps = self._depth = 0
        self._is_sketched = self._has_comm_hook = False
        self._saved: list[tuple[Any, Any]] = []
        self._raw_norms = Attached[float]()
        self._is_in_a_clip = False

    def install(self) -> None:
        hooks = sys.modules["torch.optim.optimizer"]
        self._take_sketch = shielded(self._sketch_step)
        hooks.register_optimizer_step_pre_hook(shielded(self._before_step))
        hooks.register_optimizer_step_post_hook(shielded(self._after_step))
        around(torch.autograd, "_engine_run_backward", self._before_backward)
        calls.after_backward.append(guarded(self._after_backward))
        after_call(torch.amp.GradScaler, "__init__", _start_with_a_low_scale)
        after_call(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._on_comm_hook)
        for holder in (torch.nn.utils, torch.nn.utils.clip_grad):
            self._watch_clipping(holder)
        when_imported("torch.distributed.fsdp", lambda fsdp: self._watch_clipping(fsdp.FullyShardedDataParallel))

    def _on_comm_hook(self, *args: object, **kwargs: object) -> None:
        self._has_comm_hook = True

    def _watch_clipping(self, holder: Any) -> None:
        def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
            if self._is_in_a_clip:
                return None
            self._is_in_a_clip = True
            return float(args[1] if len(args) > 1 else kwargs["max_norm"])

        def after(limit: float, norm: Any, error: BaseException | None) -> None:
            self._is_in_a_clip = False
            if error is None:
                whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
                self._sketch.clips.append([float(whole), limit])
                self._sketch.clip_stack = trim_stack(channel.current_stack())

        around(holder, "clip_grad_norm_", before, after)

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs.get("accumulate_grad", True) and calls.State.phase != "backward":
            self._sketch.stack = trim_stack(channel.current_stack())
            self._sketch.divisor = _divisor(getattr(next(iter(args[0]), None), "grad_fn", None))

    def _after_backward(self) -> None:
        self._sketch.losses.append(calls.State.last_loss)
        for optimizer, _ in steps.optimizers.items() if isinstance(self._dealer, Server) else ():
            self._raw_norms[optimizer] = sketches.gradient_norm(optimizer)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._is_sketched = False
        # Lightning leaves the backward pass to a closure, which the optimizer calls.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._then_sketch(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_sketch(args[1], optimizer), *args[2:]), kwargs
        return self._sketch_step(optimizer)

    def _then_sketch(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        @functools.wraps(closure)
        def run() -> Any:
            result = closure()
            self._take_sketch(optimizer)
            return result

        return run

    def _sketch_step(self, optimizer: Any) -> None:
        if self._is_sketched or self._steps >= self._last:
            return
        self._is_sketched, sketch, distributed = True, self._sketch, torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            sketch.rank, sketch.world = distributed.get_rank(), distributed.get_world_size()
        with torch.no_grad():
            sketch.pieces = sketches.describe(optimizer)
            own = (
                tensors.readable(each) for each in steps.parameters_of(optimizer) if tensors.shape_of(each) is not None
            )
            self._saved = [(each.data, each.detach().clone()) for each in own if each is not None]
        if raw_norm := self._raw_norms.get(optimizer):
            sketch.norm = sketches.gradient_norm(optimizer)
            sketch.kept = sketch.norm / raw_norm
        group = optimizer.param_groups[0]
        rate = group.get("initial_lr", group.get("lr"))
        sketch.learning_rate = None if rate is None else float(rate)
        sketch.precision, sketch.has_comm_hook = operations.State.precision, self._has_comm_hook
        self._dealer.stepping(sketch, self._steps + 1 == self._last)
        channel.emit_data(DATA_NAME, json.dumps(sketch.fields()).encode() + b"\n")

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        for weights, before in self._saved:
            weights.copy_(before)
        self._sketch, self._saved = _blank(), []
        self._steps += 1
        self._dealer.round = self._steps // self._steps_in_a_round


def _start_with_a_low_scale(_: object, scaler: Any, /, *args: object, **kwargs: object) -> None:
    if hasattr(scaler, "_init_scale"):
        scaler._init_scale = min(scaler._init_scale, _LARGEST_LOSS_SCALE)


def _divisor(node: Any) -> float:
    """Follows the loss back through products and quotients, such as those of accumulation and of a loss scaler."""
    divisor = 1.0
    while (kind := type(node).__name__).startswith(("DivBackward", "MulBackward")):
        with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):
            divisor *= float(node._saved_other) if kind.startswith("Div") else 1.0
        node = node.next_functions[0][0]
    return divisor

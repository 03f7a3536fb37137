"""Follows the outermost calls of models, and backward passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from distlab.probe.patching import hide_frame, unnoticed
from distlab.probe.training import generators, journal, steps, tensors
from distlab.probe.training.hooking import around, is_compiling, shielded
from distlab.protocol.training import Backward

# Whether ranks share their outputs or their random numbers shows at once, or not at all.
_DETAILED_BACKWARDS = 8

on_call: list[Callable[[Any, tuple[Any, ...], dict[str, Any], int], object]] = []
"""Each gets a module that can be trained, its arguments, and the site of the call."""
after_backward: list[Callable[[], object]] = []


class State:
    phase: Literal["idle", "forward", "backward", "gradients"] = "idle"
    """Where the process is in a step. The last lies between the backward pass and the optimizer."""
    is_in_a_model = has_called_a_model = False
    backwards = 0
    last_loss: float | None = None
    output = random_state = ""
    drawn_from: frozenset[int] = frozenset()
    """The places of the generators that models have used."""
    unscaled: tuple[int, Any] | None = None
    """The id of what a loss scaler has just returned, and the loss that it was given."""


def install() -> None:
    _watch_modules()
    around(torch.autograd, "_engine_run_backward", _before_backward, _after_backward)
    around(torch.amp.GradScaler, "scale", lambda args, _: args[1:2] or None, _after_scaling)
    steps.after_step.append(_after_step)


def _after_step(_: object) -> None:
    if State.phase != "backward":
        State.phase = "idle"


def _watch_modules() -> None:
    """torch's global hooks would be traced by the compiler, which also warns of them."""
    original, begin, end = torch.nn.Module.__call__, shielded(_before_call), shielded(_after_call)

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        begun = None if State.is_in_a_model else begin(module, args, kwargs)
        result = None
        try:
            result = original(module, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if begun is not None:
                end(begun, result)
        return result

    torch.nn.Module.__call__ = functools.update_wrapper(unnoticed(__call__), original)


def _before_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str] | None:
    """Gives the states of the random generators if those are wanted, or None if this is no model."""
    if State.phase == "backward" or not hasattr(module, "_modules") or not tensors.is_eager():
        return None
    trainable = (
        each.requires_grad for part in parts_of(module) for each in part._parameters.values() if each is not None
    )
    if (is_first_trainable := next(trainable, None)) is None:
        return None
    is_detailed = False
    if is_first_trainable or any(trainable):
        site, State.has_called_a_model = journal.site(), True
        for listener in on_call:
            listener(module, args, kwargs, site)
        if torch.is_grad_enabled():
            State.phase, is_detailed = "forward", State.backwards < _DETAILED_BACKWARDS
    states = generators.states() if is_detailed else []
    State.is_in_a_model = True
    return states


def parts_of(module: Any) -> Iterator[Any]:
    return (part for _, part in named_parts_of(module))


def named_parts_of(module: Any) -> Iterator[tuple[str, Any]]:
    """A wrapper may override `named_modules`, and the job's code must not run for the probe."""
    seen, waiting = {id(module)}, [("", module)]
    while waiting:
        prefix, part = waiting.pop()
        yield prefix, part
        for name, child in reversed(list(part._modules.items())):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append((f"{prefix}{name}.", child))


def _after_call(states: list[str], result: Any) -> None:
    State.is_in_a_model = False
    if states:
        pairs = enumerate(zip(states, generators.states(), strict=False))
        if drawn_from := {place for place, (before, after) in pairs if before != after}:
            State.random_state = generators.joined(states, drawn_from)
            State.drawn_from |= drawn_from
        outputs = [each for each in tensors.inside(result) if each.requires_grad]
        State.output = tensors.digest(tensors.glance(outputs[0])) if outputs else ""


def _after_scaling(given: tuple[Any], result: Any, _: object) -> None:
    State.unscaled = (id(result), _number(given[0]))


def _number(value: Any) -> float | None:
    tensor = tensors.readable(value) if isinstance(value, torch.Tensor) else None
    return tensor.item() if tensor is not None and tensor.numel() == 1 and tensor.is_floating_point() else None


def _before_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """`torch.autograd.grad` takes this way too, and leaves no gradient for an optimizer."""
    if State.phase == "backward" or not tensors.is_eager():
        return None
    is_for_optimizer = bool(kwargs.get("accumulate_grad", True))
    if is_for_optimizer:
        root, scaled = next(iter(args[0]), None), State.unscaled
        loss = scaled[1] if scaled and scaled[0] == id(root) else _number(root)
        journal.write(Backward(site=journal.site(), loss=loss, output=State.output, random_state=State.random_state))
        State.backwards += 1
        State.output, State.random_state, State.unscaled, State.last_loss = "", "", None, loss
    State.phase = "backward"
    return is_for_optimizer


def _after_backward(is_for_optimizer: bool, _: object, error: BaseException | None) -> None:
    State.phase = "gradients"
    for listener in after_backward if is_for_optimizer and error is None else ():
        listener()

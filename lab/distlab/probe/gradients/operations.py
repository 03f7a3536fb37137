"""Sees each of torch's operations in an experiment: to draw the same weights, and to find the lines that make batches.

A job with no loader slices or draws its batches itself, and a model may draw noise for each sample. Such a line is a
source, as a loader is.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from distlab.probe.gradients import no_grad_blocks
from distlab.probe.gradients.keeping import Keeper
from distlab.probe.gradients.serving import Server
from distlab.probe.patching import before_call, guarded
from distlab.probe.training import generators, tensors

_DRAWING = "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson"
_FILLING = "bernoulli_ normal_ uniform_ random_ exponential_ kaiming_uniform_ kaiming_normal_ trunc_normal_"
_RANDOM = frozenset([*_DRAWING.split(), *_FILLING.split()])
_NO_DATA = frozenset({"__get__", "empty", "empty_like", "new_empty"})
_OF_TORCH_OR_THE_LAB = (os.path.dirname(torch.__file__) + "/", "/.distlab/", __file__.rpartition("/probe/")[0] + "/")
_MACHINERY = ("torch.distributed", "torch.optim", "torch.amp", "torch.nn.modules", "torch.nn.parallel")
_COARSE = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_FRAMES_OF_A_CONSTRUCTOR = 12
_SEED_OF_WEIGHTS = 7919

_weights_states: dict[int, Any] = {}
"""Of each generator, by its place."""


class State:
    precision = "float32"
    is_watching = True
    autocast: tuple[str, Any] | None = None
    """The device and the type of the autocast that the job last asked for."""


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    was_watching, State.is_watching = State.is_watching, False
    try:
        yield
    finally:
        State.is_watching = was_watching


def install(dealer: Keeper | Server) -> None:
    _Watcher(dealer).__enter__()
    before_call(torch.autocast, "__enter__", _keep_full_precision)
    from_numpy, offer = torch.from_numpy, guarded(functools.partial(_offer, dealer))

    @functools.wraps(from_numpy)
    def offering(array: Any) -> Any:
        made = from_numpy(array)
        with torch._C.DisableTorchFunction():
            offered = offer("from_numpy", made, ())
        return made if offered is None else offered

    torch.from_numpy = offering


def stop_watching() -> None:
    State.is_watching = False


def _keep_full_precision(autocast: Any) -> None:
    """Rounding to 16 bits would hide an error of a few percent."""
    if autocast._enabled and State.is_watching:
        State.autocast, autocast._enabled = (autocast.device, autocast.fast_dtype), False


def _call_as_asked(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    assert State.autocast
    with unwatched(), torch.autocast(*State.autocast):
        return function(*args, **kwargs)


class _Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, dealer: Keeper | Server) -> None:
        super().__init__()
        self._offer = guarded(functools.partial(_offer, dealer))

    def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _NO_DATA or not State.is_watching:
            return function(*args, **kwargs)
        if name in _RANDOM and _draws_weights(target := args[0] if args else kwargs.get("tensor")):
            return _draw_weights(function, target, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            # The job has cast one operand itself, and relies on autocast for the other.
            if not State.autocast or name == "backward" or "type" not in str(error):
                raise
            result = _call_as_asked(function, args, kwargs)
        offered = self._offer(name, result, (args, kwargs))
        return result if offered is None else offered


def _draws_weights(target: Any) -> bool:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_OF_A_CONSTRUCTOR):
        if frame and frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame and frame.f_back
    return isinstance(target, torch.nn.Parameter)


def _draw_weights(function: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """From a stream of their own, so they depend neither on the rank's seed nor on how much data was drawn before."""
    jobs_states = [(generator, generator.get_state()) for generator in generators.every()]
    for place, (generator, _) in enumerate(jobs_states):
        if place in _weights_states:
            generator.set_state(_weights_states[place])
        else:
            generator.manual_seed(_SEED_OF_WEIGHTS)
    try:
        if not hasattr(target, "placements") or target.is_meta or not function.__name__.endswith("_"):
            return function(*args, **kwargs)
        whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        function(*([whole, *args[1:]] if args else ()), **(kwargs if args else kwargs | {"tensor": whole}))
        with torch.no_grad():
            spread = sys.modules["torch.distributed.tensor"].distribute_tensor
            return target.copy_(spread(whole, target.device_mesh, target.placements))
    finally:
        for place, (generator, state) in enumerate(jobs_states):
            _weights_states[place] = generator.get_state()
            generator.set_state(state)


def _offer(dealer: Keeper | Server, name: str, result: Any, given: Any) -> Any:
    """The operation's result as the dealer leaves it, or None if it is no draw."""
    made = list(result) if type(result) is tuple else [result]
    if not made or not isinstance(made[0], torch.Tensor):
        return None
    if made[0].dtype in _COARSE and State.precision != "bfloat16":
        State.precision = _COARSE[made[0].dtype]
    block = no_grad_blocks.current()
    if not State.is_watching or not (block or torch.is_grad_enabled()) or not tensors.is_eager():
        return None
    operands = [each for each in tensors.inside(given) if each.ndim]
    data = [each for each in operands if not each.requires_grad]
    if len(data) < len(operands) and (block or name not in _RANDOM):
        if data and not block:
            dealer.met_weights(len(data[0]))
        return None
    if not all(_is_plain_data(each) for each in made) or (frame := _caller(name in _RANDOM)) is None:
        return None
    key = (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, name, block)
    lengths = frozenset(() if name in _RANDOM else map(len, operands))
    dealt = [dealer.tensor(key, each, lengths) for each in made]
    return tuple(dealt) if type(result) is tuple else dealt[0]


def _is_plain_data(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.requires_grad:
        return False
    return bool(value.ndim and value.numel() and tensors.readable(value) is not None)


def _caller(is_random: bool) -> FrameType | None:
    """Libraries and models work out what they need from the batch. Only their random numbers are draws."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_OF_TORCH_OR_THE_LAB):
        if not is_random and frame.f_globals.get("__name__", "").startswith(_MACHINERY):
            return None
        frame = frame.f_back
    if frame is None or is_random:
        return frame
    code = frame.f_code
    return None if "-packages/" in code.co_filename or code.co_name in ("forward", "__init__") else frame

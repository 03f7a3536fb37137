"""Calls every model with fixed weights, and disturbs some of the calls to see which published values follow."""

from __future__ import annotations

import functools
import random
import sys
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distlab.probe import channel
from distlab.probe.evaluation import weights
from distlab.probe.patching import before_call
from distlab.probe.training import calls, generators, journal, tensors
from distlab.probe.training.hooking import around, hide_frame, is_compiling, shielded, unnoticed
from distlab.protocol.evaluation import Answered, Combined

_COMBINING = "allreduce allreduce_coalesced reduce allgather all_gather_single _allgather_base gather send recv"
_FEW_NUMBERS, _MOST_ROWS = 32, 1024


@dataclass
class _Call:
    place: int
    is_disturbed: bool
    is_held: bool
    last_output: Any = None


class _Experiment:
    draw = noise = 0
    disturbs = ""
    evaluations: frozenset[int] = frozenset()


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def install(draw: int, disturbs: str, noise: int, evaluations: Sequence[int]) -> None:
    """`evaluations` are the places of the calls that evaluate, as an earlier run showed."""
    _Experiment.draw, _Experiment.disturbs, _Experiment.noise = draw, disturbs, noise
    _Experiment.evaluations = frozenset(evaluations)
    weights.undo_steps()
    _watch_modules()
    # With 16 bits, a sample's output depends on the size of its batch.
    before_call(torch.autocast, "__enter__", lambda context: setattr(context, "_enabled", False))
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        for name in (each for each in _COMBINING.split() if hasattr(group, each)):
            around(group, name, _on_combining)


def _watch_modules() -> None:
    original = torch.nn.Module.__call__
    begin, follow, end = shielded(_begin), shielded(_follow_layer), shielded(_end)

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        begun = None if _running.call else begin(module, args, kwargs)
        try:
            result = original(module, *args, **kwargs)
            changed = follow(module, result) if _running.call else None
            return result if changed is None else changed
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if begun is not None:
                end(begun)

    torch.nn.Module.__call__ = functools.update_wrapper(unnoticed(__call__), original)


def _begin(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    if calls.State.phase == "backward" or not hasattr(module, "_modules") or not tensors.is_eager():
        return None
    parameters = [each for part in calls.parts_of(module) for each in part._parameters.values() if each is not None]
    if not parameters or torch.utils.data.get_worker_info() is not None:
        return None
    if not any(each.requires_grad for each in parameters):
        # The journal passes over a model that cannot be trained, such as a moving average.
        calls.State.has_called_a_model = True
        for listener in calls.on_call:
            listener(module, args, kwargs, journal.site())
    place = _place(module)
    is_disturbed = _is_disturbed(place)
    if _Experiment.disturbs == "training" and not is_disturbed:
        _shift_random_numbers()
    # One rank's shard is part of every rank's weights.
    is_redrawn = is_disturbed and not (_Experiment.disturbs == "other-ranks" and weights.is_sharded(module))
    is_held = weights.hold(module, -1 - _Experiment.noise if is_redrawn else _Experiment.draw)
    _running.call = _Call(place, is_disturbed, is_held)
    return _running.call


def _place(module: Any) -> int:
    # A warm start and a cold one begin in different frames.
    frames = [each[:2] for each in channel.current_stack() if not each[0].startswith("<") and "runpy" not in each[0]]
    return zlib.crc32(repr((frames, torch.is_grad_enabled(), module.training)).encode())


def _is_disturbed(place: int) -> bool:
    if _Experiment.disturbs == "other-ranks":
        return bool(torch.distributed.is_initialized() and torch.distributed.get_rank())
    return _Experiment.disturbs == ("evaluation" if place in _Experiment.evaluations else "training")


def _shift_random_numbers() -> None:
    """An evaluation that draws random numbers then gives other values, although the job has a seed."""
    torch.rand(1, device="cpu")
    for generator in generators.of_gpus():
        # To draw from it would start a context on a GPU that may be another rank's.
        generator.manual_seed(zlib.crc32(bytes(generator.get_state().tolist())))
    random.random()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.random()


def _follow_layer(module: Any, output: Any) -> Any:
    """What to return in the place of a layer's output, if anything."""
    call = _running.call
    weight = module._parameters.get("weight") if "weight" in module._parameters else vars(module).get("weight")
    if call is None or weight is None or type(output) is not torch.Tensor or not tensors.is_eager():
        return None
    if not output.is_floating_point() or not output.numel() or tensors.readable(output) is None:
        return None
    call.last_output = output.detach()
    if not call.is_disturbed or not type(module).__module__.startswith(("torch.", "transformers.")):
        return None
    # Other weights alone may give all samples the same class as before. The noise is the same for the same batch.
    size = call.last_output.float().square().mean().sqrt().item()
    generator = torch.Generator().manual_seed(zlib.crc32(repr((size, _Experiment.noise)).encode()))
    noise = torch.randn(output.shape, generator=generator, device="cpu").to(output)
    return 0.6 * output + 0.9 * size * noise


def _end(call: _Call) -> None:
    _running.call = None
    record = Answered(place=call.place, is_held=call.is_held)
    if (output := call.last_output) is not None:
        record.is_rough = output.element_size() < 4
        if output.ndim and len(output) <= _MOST_ROWS:
            sizes = output.reshape(len(output), -1).float().abs().mean(1).tolist()
            record.sizes = [float(f"{each:.5g}") for each in sizes]
    journal.write(record)


def _on_combining(args: tuple[Any, ...], _: object) -> None:
    if _running.call or calls.State.phase == "backward" or not calls.State.has_called_a_model or not tensors.is_eager():
        return
    # Where a call has an output and an input, the input comes last.
    given = list(tensors.inside(args[1:3]))[-1:]
    is_few = given and given[0].numel() <= _FEW_NUMBERS and not given[0].is_complex()
    journal.write(Combined(values=given[0].detach().reshape(-1).double().tolist() if is_few else []))

"""Tells what a job sends through its groups by hand, and so which ranks train one model and which split it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from distlab.probe.patching import when_imported
from distlab.probe.torch import group_calls
from distlab.probe.training import journal, steps, tensors, wrappers
from distlab.probe.training.calls import State
from distlab.probe.training.hooking import around, shielded
from distlab.protocol.codes import Cargo
from distlab.protocol.training import Shared

_AVERAGERS = "torch.distributed.algorithms.model_averaging.averagers"
# A few numbers are a metric.
_FEWEST_IN_A_BUCKET = 16

_told: set[tuple[Cargo, str]] = set()
_reduced_shapes: set[Any] = set()
"""Of what was reduced between steps."""


def install() -> None:
    if not torch.distributed.is_available():
        return
    kinds = {
        _reduced: (*group_calls.REDUCTIONS, *group_calls.SCATTERED_REDUCTIONS),
        _gathered: group_calls.GATHERINGS,
        _handed_over: ("send", *group_calls.RECEIVES, *group_calls.ALL_TO_ALL),
        _broadcast: ("broadcast",),
    }
    for classify, names in kinds.items():
        group_calls.listen(names, shielded(partial(_on_sending, classify)))
    # A short run of local SGD may end before its first average.
    when_imported(
        _AVERAGERS, lambda module: around(module.ModelAverager, "__init__", lambda args, _: args[0], _on_averager)
    )


def _on_averager(averager: Any, *_: object) -> None:
    if group := getattr(averager, "process_group", None):
        journal.write(Shared(what="weights", ranks=wrappers.ranks_of(group)))


def forget() -> None:
    _told.clear()


def _on_sending(classify: Any, group: Any, *args: Any) -> None:
    if not steps.optimizers.items() or group.size() < 2 or not tensors.is_eager():
        return
    # Where a call has an output and an input, the input comes last.
    sent = [each for each in tensors.inside(args[:2]) if each.is_floating_point()]
    if sent and group in torch.distributed.distributed_c10d._world.pg_group_ranks:
        name = group.group_name
        if (what := classify(sent[-1], lambda what: (what, name) in _told)) and (what, name) not in _told:
            _told.add((what, name))
            journal.write(Shared(what=what, ranks=wrappers.ranks_of(group)))


def _handed_over(*_: object) -> Cargo:
    return "handover"


def _gathered(tensor: Any, is_told: Any) -> Cargo | None:
    if State.phase == "forward":
        if is_told("shards") or _is_weight(tensor):
            return "shards"
        return "activations" if tensor.ndim > 1 else None
    if State.phase == "backward":
        return "activations" if tensor.ndim > 1 and not _is_like_a_parameter(tensor) else None
    return _reduced(tensor, is_told) if State.phase == "gradients" else _of_a_first_step(tensor)


def _of_a_first_step(tensor: Any) -> Cargo | None:
    """A model that is made of functions has a forward pass that the probe does not see."""
    is_unseen = not State.backwards and not State.has_called_a_model
    return "activations" if is_unseen and tensor.ndim > 1 and not _is_weight(tensor) else None


def _broadcast(tensor: Any, _: object) -> Cargo | None:
    return "activations" if State.phase == "forward" and tensor.requires_grad and not _is_weight(tensor) else None


def _reduced(tensor: Any, is_told: Any) -> Cargo | None:
    if State.phase == "forward":
        return "activations" if tensor.ndim > 1 and not is_told("activations") and not _is_weight(tensor) else None
    if State.phase == "idle" and not steps.count():
        return _of_a_first_step(tensor)
    if State.phase == "idle":
        return "weights" if not is_told("weights") and _holds_weights(tensor) else None
    if State.phase == "backward" and tensor.ndim > 1 and not _is_like_a_parameter(tensor):
        return "activations"
    if is_told("gradients"):
        return None
    is_bucket = tensor.ndim == 1 and tensor.numel() >= _FEWEST_IN_A_BUCKET
    return "gradients" if is_bucket or _is_gradient(tensor) or _has_the_size_of_weights(tensor) else None


def _parameters() -> list[list[Any]]:
    """Of each optimizer."""
    return [
        [each for each in steps.parameters_of(optimizer) if tensors.shape_of(each) is not None]
        for optimizer, _ in steps.optimizers.items()
    ]


def _address(tensor: Any) -> int | None:
    readable = None if tensor is None else tensors.readable(tensor)
    return None if readable is None else tensors.address_of(readable)


def _is_weight(tensor: Any) -> bool:
    address = tensors.address_of(tensor)
    return any(_address(each) == address for own in _parameters() for each in own)


def _is_gradient(tensor: Any) -> bool:
    address = tensors.address_of(tensor)
    return any(each.is_leaf and _address(each.grad) == address for own in _parameters() for each in own)


def _is_like_a_parameter(tensor: Any) -> bool:
    return any(each.shape == tensor.shape for own in _parameters() for each in own)


def _has_the_size_of_weights(tensor: Any) -> bool:
    """A copy of one matrix, or of them all in a row."""
    totals = {sum(each.numel() for each in own) for own in _parameters()}
    return _is_like_a_parameter(tensor) if tensor.ndim > 1 else tensor.numel() in totals and tensor.numel() > 3


def _holds_weights(tensor: Any) -> bool:
    """One matrix with a weight's shape may be anything. Copies of them all are the weights."""
    if tensor.ndim < 2 or _is_weight(tensor):
        return _is_weight(tensor) or _has_the_size_of_weights(tensor)
    _reduced_shapes.add(tensor.shape)
    matrices = ({each.shape for each in own if each.ndim > 1} for own in _parameters())
    return any(tensor.shape in shapes and shapes <= _reduced_shapes for shapes in matrices)

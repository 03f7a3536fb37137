"""Digests each model's weights around every optimizer step, and talks to no other rank."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from typing import Any

import torch

from distlab.probe.patching import guarded
from distlab.probe.training import calls, following, journal, models, steps, tensors
from distlab.probe.training.hooking import around, shielded
from distlab.probe.training.models import Model, Slot
from distlab.protocol.codes import WeightsMoment
from distlab.protocol.training import WIDTH, Weights

# Every element of a large model is read after steps 1, 16, 256 and so on, and at the end.
_WHOLE_EVERY_POWER_OF = 16
_FEW_TENSORS = 16
_GONE = "-" * WIDTH


class _Watch:
    def __init__(self, model: Model) -> None:
        self.number, self.is_sharded = model.number, model.is_sharded
        self.steps, self.next_whole = 0, 1
        self.digests: list[str] = []
        self.infinite_at_first: set[int] | None = None
        self.non_finite: list[int] = []
        self.training_sites: set[int] = set()
        self.sites: set[int] = set()
        """Those that have called it with gradients since the last step."""
        self.uses: set[tuple[int, int]] = set()
        """Since the last backward pass or step: each site with the version of the weights that it used."""
        self.is_due = self.had_a_bad_loss = False


_watches: weakref.WeakKeyDictionary[Model, _Watch] = weakref.WeakKeyDictionary()


def install() -> None:
    following.install()
    models.on_found.append(guarded(_on_found))
    steps.before_step.append(guarded(_before_step))
    steps.after_step.append(guarded(_after_step))
    calls.on_call.append(guarded(_on_call))
    calls.after_backward.append(guarded(_after_backward))
    journal.on_leaving.append(shielded(_settle))
    if torch.distributed.is_available():
        # Under Join the ranks take different numbers of steps, and agree again from here.
        around(torch.nn.parallel.DistributedDataParallel, "_sync_final_model", lambda *_: True, lambda *_: _settle())


def _on_found(model: Model) -> None:
    _watches[model] = _Watch(model)
    _look(model, "before")


def _stepped_by(optimizer: Any) -> list[Model]:
    # With overlap, ZeRO's update is still under way.
    return [] if getattr(optimizer, "_overlap_with_ddp", False) else models.trained_by(optimizer)


def _is_one_of_many(optimizer: Any, model: Model) -> bool:
    """Optimizers of one parameter each, or that step within the backward pass, make one step together."""
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    return calls.State.phase == "backward" or (size == 1 and len(model.slots) > _FEW_TENSORS)


def _before_step(optimizer: Any) -> None:
    for model in _stepped_by(optimizer):
        if not _is_one_of_many(optimizer, model) and _may_have_changed(model):
            _look(model, "before")


def _may_have_changed(model: Model) -> bool:
    """Loading and averaging change many tensors, so some are enough to tell. A change to one shows after the step."""
    watch, every = _watches[model], len(model.slots) // _FEW_TENSORS + 1
    for at in range(watch.steps % every, len(model.slots), every):
        tensor = _readable(model.slots[at]) if model.slots[at].role == "trained" else None
        if tensor is not None and tensors.digest(tensors.glance(tensor)) != watch.digests[at]:
            return True
    return every == 1


def _after_step(optimizer: Any) -> None:
    for model in _stepped_by(optimizer):
        _watches[model].is_due = True
        if not _is_one_of_many(optimizer, model):
            _end_step(model)


def _end_step(model: Model) -> None:
    if (watch := _watches[model]).is_due:
        watch.steps, watch.is_due = watch.steps + 1, False
        watch.training_sites |= watch.sites
        watch.sites, watch.uses = set(), set()
        is_whole = watch.steps == watch.next_whole
        watch.next_whole *= _WHOLE_EVERY_POWER_OF if is_whole else 1
        step = steps.last()
        _look(model, "after", step.site if step else None, is_whole)


def _after_backward() -> None:
    for model in models.living:
        _end_step(model)
        _watches[model].uses.clear()
        _watches[model].had_a_bad_loss |= not math.isfinite(calls.State.last_loss or 0)


def _on_call(module: Any, _: object, __: object, site: int) -> None:
    for model in models.living:
        watch = _watches[model]
        if watch.is_sharded or not _is_part_of(module, model):
            continue
        _end_step(model)
        if torch.is_grad_enabled():
            watch.sites.add(site)
            if site in watch.training_sites:
                continue
        versions = sum(each._version for each in model.tensors() if _has_a_version(each))
        if (site, versions) not in watch.uses:
            watch.uses.add((site, versions))
            _look(model, "use", site)


def _has_a_version(tensor: Any) -> bool:
    return tensor is not None and tensor.requires_grad and not tensor.is_inference()


def _is_part_of(module: Any, model: Model) -> bool:
    """It may have been wrapped since it was found."""
    while id(module) not in model.parts and len(module._modules) == 1:
        (module,) = (child for _, child in module._modules.items())
        if module is None:
            return False
    return id(module) in model.parts


def _settle() -> None:
    for model in models.living:
        if any(each is not None for each in model.tensors()):
            _end_step(model)
            _look(model, "settled", is_whole=True)


def _look(model: Model, moment: WeightsMoment, site: int | None = None, is_whole: bool = False) -> None:
    watch = _watches[model]
    is_first = not watch.digests
    # A frozen tensor is compared only as training begins, since a moving average on one rank is one too.
    passed_over = ("norm",) if is_first else ("norm", "frozen")
    found = [None if slot.role in passed_over else _readable(slot) for slot in model.slots]
    glances = [None if each is None else tensors.glance(each) for each in found]
    digests = [_GONE if each is None else tensors.digest(each) for each in glances]
    if moment == "before" and digests == watch.digests:
        return
    record = Weights(model=model.number, moment=moment, site=site)
    if digests != watch.digests:
        record.digests = "".join(digests)
    if is_whole and any(each is not None and each.numel() > tensors.GLANCE_ELEMENTS for each in found):
        record.whole = "".join(_GONE if each is None else tensors.digest(tensors.memory_of(each)) for each in found)
    had_none = not watch.non_finite
    if is_first or is_whole or watch.non_finite or watch.had_a_bad_loss or _looks_broken(found, glances):
        watch.non_finite = _non_finite(model, watch)
        watch.had_a_bad_loss &= moment != "after"
    watch.digests, record.non_finite = digests, watch.non_finite
    journal.write(record)
    if had_none and watch.non_finite:
        journal.flush()


def _readable(slot: Slot) -> Any:
    return None if (tensor := slot.find()) is None else tensors.readable(tensor)


def _looks_broken(found: list[Any], glances: list[bytes | None]) -> bool:
    if (step := steps.last()) and not math.isfinite(step.gradient_norm or 0):
        return True
    by_type: dict[Any, list[bytes]] = defaultdict(list)
    for tensor, glance in zip(found, glances, strict=True):
        if glance and tensor.dtype in tensors.FLOATS:
            by_type[tensor.dtype].append(glance)
    return not all(tensors.are_finite(b"".join(parts), dtype) for dtype, parts in by_type.items())


def _non_finite(model: Model, watch: _Watch) -> list[int]:
    """A step that a loss scaler skips can spoil a norm's statistics. A parameter can be a mask of infinities."""
    found = {at: _readable(slot) for at, slot in enumerate(model.slots) if slot.role in ("trained", "norm")}
    floats = {at: each for at, each in found.items() if each is not None and each.dtype in tensors.FLOATS}
    broken = {at for at, tensor in floats.items() if not tensors.is_finite(tensor)}
    if watch.infinite_at_first is None:
        watch.infinite_at_first = broken
    return sorted(at for at in broken if at not in watch.infinite_at_first or floats[at].isnan().any())

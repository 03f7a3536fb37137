"""Finds the models that a process trains: the modules that hold its optimizers' parameters."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch

from distlab.probe.training import calls, journal, loose_tensors, steps, tensors, wrappers
from distlab.probe.training.calls import named_parts_of, parts_of
from distlab.probe.training.hooking import Attached
from distlab.protocol.codes import Keeper, TensorRole
from distlab.protocol.training import Model as ModelRecord

# A job that makes an optimizer at every step, for an inner loop, must not pay for a search each time.
_MOST_SEARCHES = 40
_A_RANKS_OWN = re.compile("running_|queue|bank|cache|mem|state|hidden|history|prev|last", re.IGNORECASE)
_A_STATISTIC = re.compile("mean|var|std|avg|min|max|scale|count|num|hist|per_|seen|loss|usage|_[uv]$", re.IGNORECASE)


@dataclass
class Slot:
    """The place of a tensor. It is looked up anew each time, since loading a checkpoint can replace it."""

    name: str
    role: TensorRole
    keeper: Keeper
    ranks: list[int] | None
    find: Callable[[], Any]


@dataclass(eq=False)
class Model:
    number: int
    slots: list[Slot]
    parts: set[int] = field(default_factory=set)
    """The ids of its modules."""

    @property
    def is_sharded(self) -> bool:
        return any(slot.keeper == "sharded" for slot in self.slots)

    def tensors(self) -> list[Any]:
        return [slot.find() for slot in self.slots]


@dataclass
class _Trained:
    """What an optimizer trains."""

    parameters: int
    models: list[Model]
    has_unknown: bool
    """Some of its tensors are in no module, and have had no gradient yet."""


living: list[Model] = []
on_found: list[Callable[[Model], object]] = []
_by_optimizer = Attached[_Trained]()
_called = Attached[bool]()
"""The modules that were called with gradients since the last step."""
_had_gradients = Attached[bool]()
"""For each optimizer, whether all its tensors had a gradient when a model was first called after it was made."""
_numbers, _searches = count(), count()


def install() -> None:
    calls.on_call.append(_note_call)
    calls.after_backward.append(_after_backward)
    steps.before_step.append(_before_step)
    steps.after_step.append(lambda _: _called.clear())
    steps.after_step.append(lambda _: loose_tensors.release_unused())


def forget() -> None:
    living.clear()
    _by_optimizer.clear()
    loose_tensors.forget()


def _note_call(module: Any, *_: object) -> None:
    if torch.is_grad_enabled():
        _called[module] = True
        for optimizer, _number in steps.optimizers.items():
            if _had_gradients.get(optimizer) is None:
                own = steps.parameters_of(optimizer)
                _had_gradients[optimizer] = all(each.is_leaf and each.grad is not None for each in own)


def _after_backward() -> None:
    """A rank that never steps has a model too."""
    for optimizer, _ in steps.optimizers.items():
        known = _known(optimizer)
        # An offloaded optimizer keeps buffers for its copies' gradients, which autograd has not filled.
        holds_copies = not known.models and _had_gradients.get(optimizer)
        if known.has_unknown and not holds_copies and _add_loose_tensors(optimizer, _followed().keys()):
            _note_models(optimizer)


def _before_step(optimizer: Any) -> None:
    known = _known(optimizer)
    if not known.models and any(each.is_leaf and each.grad is not None for each in steps.parameters_of(optimizer)):
        # It steps copies, as DeepSpeed's does, and they stand for the modules that were called.
        originals: set[int] = set()
        for module, _ in _called.items():
            originals |= {id(each) for each in _parameters(module) if each.requires_grad}
            _add_module(module, originals - _followed().keys())
        known.models, known.has_unknown = _holding(originals), False


def trained_by(optimizer: Any) -> list[Model]:
    return _known(optimizer).models


def _known(optimizer: Any) -> _Trained:
    size = sum(len(group["params"]) for group in getattr(optimizer, "param_groups", ()))
    if (known := _by_optimizer.get(optimizer)) is not None and known.parameters == size:
        return known
    if wanted := set(map(id, steps.parameters_of(optimizer))) - _followed().keys():
        trained = {id(each) for other, _ in steps.optimizers.items() for each in steps.parameters_of(other)}
        for root in _roots_holding(wanted):
            _add_module(root, trained - _followed().keys())
    return _note_models(optimizer)


def _note_models(optimizer: Any) -> _Trained:
    own = list(map(id, steps.parameters_of(optimizer)))
    known = _by_optimizer[optimizer] = _Trained(len(own), _holding(set(own)), not set(own) <= _followed().keys())
    return known


def _holding(tensor_ids: set[int]) -> list[Model]:
    followed = _followed()
    return sorted({followed[each] for each in tensor_ids if each in followed}, key=lambda model: model.number)


def _followed() -> dict[int, Model]:
    found = {
        id(tensor): model
        for model in living
        for slot in model.slots
        if slot.role == "trained" and (tensor := slot.find()) is not None
    }
    alive = set(found.values())
    living[:] = [model for model in living if model in alive]
    return found


def _parameters(module: Any) -> Iterator[Any]:
    return (each for part in parts_of(module) for each in part._parameters.values() if each is not None)


def _roots_holding(wanted: set[int]) -> list[Any]:
    """The outermost modules, the largest first."""
    modules = wrappers.wrapped_modules()
    if not wanted <= {id(each) for module in modules for each in _parameters(module)}:
        # The collector does not list what the job has frozen.
        modules = [module for module, _ in _called.items()] + (
            _all_modules() if next(_searches) < _MOST_SEARCHES else []
        )
    children = {id(child) for module in modules for child in module._modules.values()}
    sizes = {
        id(module): (-held, type(module).__name__, module)
        for module in modules
        if id(module) not in children and (held := sum(id(each) in wanted for each in _parameters(module)))
    }
    return [module for *_, module in sorted(sizes.values(), key=lambda each: each[:2])]


def _all_modules() -> list[Any]:
    """A search finds them however the job calls them. It takes a tenth of a second."""
    kinds, waiting = set(), [torch.nn.Module]
    while waiting:
        kinds.add(kind := waiting.pop())
        waiting += type.__subclasses__(kind)
    return [each for each in gc.get_objects() if type(each) in kinds and "_modules" in tensors.attributes_of(each)]


def _in_module(holder: Any, table: str, name: str) -> Callable[[], Any]:
    reference, first_id = weakref.ref(holder), id(getattr(holder, table)[name])

    def find() -> Any:
        if (module := reference()) is None:
            return None
        if name in (entries := getattr(module, table)):
            return entries[name]
        # Pruning and parametrisations keep it under another name.
        return next((each for each in _parameters(module) if id(each) == first_id), None)

    return find


def _add_module(root: Any, trained: set[int]) -> None:
    if trained.isdisjoint(map(id, _parameters(root))):
        return
    keepers, slots, parts = wrappers.Keepers(root), [], set(map(id, parts_of(root)))
    seen = {id(tensor) for model in living for tensor in model.tensors()} - trained
    for prefix, part in named_parts_of(wrappers.unwrapped(root)):
        for table in ("_parameters", "_buffers"):
            for name, tensor in getattr(part, table).items():
                if tensor is None or id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                keeper, ranks = keepers.of(tensor, part)
                if table == "_buffers":
                    role = _role_of_buffer(part, name, tensor, keepers.sends_buffers(part))
                else:
                    role = "trained" if id(tensor) in trained else "frozen" if keeper == "ddp" else None
                if role:
                    find = _in_module(part, table, name)
                    slots.append(Slot(wrappers.plain_name(prefix + name), role, keeper, ranks, find))
    _add(Model(next(_numbers), slots, parts))


def _role_of_buffer(holder: Any, name: str, buffer: Any, is_broadcast: bool) -> TensorRole | None:
    """Nothing that a job does shows what a buffer is for. So its name can excuse a difference, and never prove one."""
    if name in ("running_mean", "running_var"):
        return "norm"
    is_saved = name not in tensors.attributes_of(holder).get("_non_persistent_buffers_set", ())
    is_torchs = type(holder).__module__.startswith("torch.")
    if is_broadcast or is_torchs or not is_saved or not buffer.is_floating_point() or _A_RANKS_OWN.search(name):
        return None
    dimensions = sum(size > 1 for size in buffer.shape)
    return "table" if dimensions > 1 or (dimensions and not _A_STATISTIC.search(name)) else "statistic"


def _add_loose_tensors(optimizer: Any, followed: Container[int]) -> bool:
    """Such as a learned temperature. Copies that a mixed-precision optimizer steps get no gradient from autograd."""
    loose = {
        (number, place): tensor
        for number, group in enumerate(optimizer.param_groups)
        for place, tensor in enumerate(group["params"])
        if id(tensor) not in followed and tensor.is_leaf and tensor.grad is not None
    }
    if not loose:
        return False
    finder, keepers, slots = loose_tensors.Finder(optimizer), wrappers.Keepers(None), []
    for (number, place), tensor in loose.items():
        name = f"{place} in group {number} of the {type(optimizer).__name__} optimizer"
        slots.append(Slot(name, "trained", *keepers.of(tensor, None), partial(finder.find, number, place)))
    _add(Model(next(_numbers), slots))
    return True


def _add(model: Model) -> None:
    described = [[slot.name, slot.role, slot.keeper, slot.ranks] for slot in model.slots]
    shapes = [(slot.name, slot.keeper, tensors.shape_of(slot.find())) for slot in model.slots]
    signature = tensors.digest(repr(shapes).encode())
    journal.write(ModelRecord(number=model.number, signature=signature, tensors=described, is_loose=not model.parts))
    living.append(model)
    for listener in on_found:
        listener(model)

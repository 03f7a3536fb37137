"""Whatever would put a tensor on a GPU checks the index and leaves the tensor on the CPU.

These are plain wrappers: a `TorchFunctionMode` would slow every operation and miss other threads.
"""

from __future__ import annotations

import sys
import warnings
from functools import partial
from typing import Any

import torch
import torch.utils._device

from distlab.probe.gpus import residence
from distlab.probe.gpus.devices import CPU, node
from distlab.probe.gpus.patching import Function, job_is_asking, returning, wrap
from distlab.probe.gpus.rng import generators
from distlab.probe.patching import when_imported

_RANDOM_FACTORIES = ("rand", "randn", "randint", "randperm", "normal")
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
    eye full full_like hamming_window hann_window kaiser_window linspace logspace ones ones_like rand_like
    randint_like randn_like range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor
    sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_FACTORY_METHODS = (
    "new",
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
)
_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def _factory(original: Function, random: bool = False) -> Function:
    may_share = original.__name__ in ("as_tensor", "asarray")

    def make(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return original(*args)
        kwargs.pop("pin_memory", None)
        if (gpu := node.place(kwargs.get("device"))) is not None:
            kwargs["device"] = CPU
            if random and kwargs.get("generator") is None:
                kwargs["generator"] = generators[gpu]
        made = original(*args, **kwargs)
        if may_share:
            return residence.after_a_move(made) if node.used and kwargs.get("device") else made
        if gpu is not None:
            residence.settle(made, gpu)
        return made

    return make


def _from_data(original: Function) -> Function:
    def make(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("data"), torch.Tensor):
            caller = sys._getframe(1)
            node.tensors_copied_at.add((caller.f_code.co_filename, caller.f_lineno))
        return original(*args, **kwargs)

    return make


def _arrived(moved: Any, gpu: int) -> Any:
    """Any other tensor is also the one that stayed on the CPU."""
    if type(moved) is torch.nn.Parameter or sys._getframe(2).f_code.co_filename.endswith("/nn/modules/module.py"):
        residence.settle(moved, gpu)
    return residence.after_a_move(moved)


def _to(original: Function) -> Function:
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and (gpu := node.place(args[0])) is not None:
            return _arrived(original(self, CPU, *args[1:], **kwargs), gpu)
        if "device" in kwargs and (gpu := node.place(kwargs["device"])) is not None:
            return _arrived(original(self, *args, **kwargs | {"device": CPU}), gpu)
        moved = original(self, *args, **kwargs)
        if node.used and isinstance(args[0] if args else kwargs.get("device"), str | torch.device | torch.Tensor):
            # The target is the CPU, or the GPU of another tensor.
            residence.note_copy_to_the_cpu(self)
            return residence.after_a_move(moved) if job_is_asking() else moved
        return moved

    return to


def _type_as(original: Function) -> Function:
    def type_as(self: Any, other: Any) -> Any:
        moved = original(self, other)
        return residence.after_a_move(moved) if node.used and job_is_asking() else moved

    return type_as


def _cpu(original: Function) -> Function:
    def cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        residence.note_copy_to_the_cpu(self)
        return original(self, *args, **kwargs)

    return cpu


def _use(device: Any) -> int:
    """For `.cuda(device)`, where the device may be absent, or another tensor's."""
    if (gpu := node.place(device)) is not None:
        return gpu
    return node.current if device == CPU else node.use(None)


def _tensor_cuda(self: Any, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
    return _arrived(self.to(**layout) if layout else self, _use(device))


def _storage_cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
    _use(device)
    return self


def _type(original: Function) -> Function:
    def type(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        cpu_type = dtype.replace("torch.cuda.", "torch.") if isinstance(dtype, str) else dtype
        return original(self, cpu_type, *args, **kwargs)

    return type


def _is_cuda(self: Any) -> bool:
    """The job's own `assert x.is_cuda` holds. A library must not take the answer as leave to run a kernel."""
    file = sys._getframe(1).f_code.co_filename
    return bool(node.used) and self.is_cpu and "-packages/" not in file


def _pin_nothing(module: Any) -> None:
    module.pin_memory = module.unpin_memory = returning()


def _install_factories() -> None:
    # `with torch.device("meta")` knows the factories by identity, and is handed the originals.
    torch.utils._device._device_constructors()
    for name in (*_FACTORIES.split(), *_RANDOM_FACTORIES):
        wrap(torch, name)(partial(_factory, random=name in _RANDOM_FACTORIES))
        if name in ("tensor", "as_tensor"):
            wrap(torch, name)(_from_data)
        # TorchScript knows them by identity too.
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for name in ("fftfreq", "rfftfreq"):
        wrap(torch.fft, name)(_factory)
        torch.jit._builtins._register_builtin(getattr(torch.fft, name), f"aten::fft_{name}")
    for name in ("nested_tensor", "as_nested_tensor"):
        wrap(torch.nested, name)(_factory)
    for name in _FACTORY_METHODS:
        wrap(torch.Tensor, name)(_factory)
    for name in _LEGACY_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))

    @wrap(torch.utils._device.DeviceContext, "__init__")
    def _(original: Function) -> Function:
        def init(self: Any, device: Any) -> None:
            node.has_default_device |= str(device) != "meta"
            original(self, device if node.place(device) is None else CPU)

        return init

    @wrap(torch, "set_default_tensor_type")
    def _(original: Function) -> Function:
        def set_default_tensor_type(t: Any) -> None:
            node.has_default_device = True
            original(t.replace("torch.cuda.", "torch.") if isinstance(t, str) else t)

        return set_default_tensor_type


def install() -> None:
    _install_factories()
    wrap(torch.Tensor, "to")(_to)
    wrap(torch.Tensor, "type")(_type)
    wrap(torch.Tensor, "cpu")(_cpu)
    wrap(torch.Tensor, "type_as")(_type_as)
    torch.Tensor.cuda = _tensor_cuda
    # A lazy module's parameters allow only the methods on this list.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods += [torch.Tensor.to, torch.Tensor.cpu]
    torch.Tensor.is_cuda = property(_is_cuda)
    torch.Tensor.pin_memory = lambda self, device=None: self
    torch.UntypedStorage.cuda = torch.TypedStorage.cuda = _storage_cuda
    when_imported("torch.cuda._pin_memory_utils", _pin_nothing)
    warnings.filterwarnings("ignore", message="'pin_memory' argument is set as true")

    @wrap(torch._C._nn, "_parse_to")
    def _(original: Function) -> Function:
        def parse_to(*args: Any, **kwargs: Any) -> Any:
            # A build without CUDA refuses a bare index, as in `module.to(0)`.
            if args and type(args[0]) is int:
                args = (torch.device("cuda", args[0]), *args[1:])
            return original(*args, **kwargs)

        return parse_to

"""DeepSpeed compiles its kernels when a job first needs them. Its two Adams are plain operations here instead."""

from __future__ import annotations

from typing import Any

import torch

from distlab.probe.gpus.devices import node
from distlab.probe.gpus.limits import refuse
from distlab.probe.gpus.patching import Function, wrap
from distlab.probe.patching import when_imported


def _adam_step(tensors: Any, step: int, settings: tuple[float, ...], is_decoupled: bool, corrects_bias: bool) -> None:
    """In float32 at least, as the kernels compute it."""
    rate, first_beta, second_beta, epsilon, decay = settings
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    weight, gradient, mean, square = (each.data.to(wide) for each in tensors)
    if not is_decoupled:
        gradient = gradient.add(weight, alpha=decay)
    mean.lerp_(gradient, 1 - first_beta)
    square.lerp_(gradient.square(), 1 - second_beta)
    first_bias, second_bias = (1 - beta**step if corrects_bias else 1 for beta in (first_beta, second_beta))
    weight.mul_(1 - rate * decay * is_decoupled)
    weight.addcdiv_(mean, (square / second_bias).sqrt_().add_(epsilon), value=-rate / first_bias)
    for target, result in ((tensors[0], weight), (tensors[2], mean), (tensors[3], square)):
        target.data.copy_(result)


class _Kernels:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: refuse(f"DeepSpeed's kernel {name}")


class _FusedAdam(_Kernels):
    def multi_tensor_adam(self, _chunk: int, _skip: Any, lists: Any, *numbers: Any) -> None:
        rate, first_beta, second_beta, epsilon, step, is_decoupled, corrects_bias, decay = numbers
        for gradient, weight, mean, square in zip(*lists, strict=True):
            settings = (rate, first_beta, second_beta, epsilon, decay)
            _adam_step((weight, gradient, mean, square), step, settings, bool(is_decoupled), bool(corrects_bias))


class _CpuAdam(_Kernels):
    def __init__(self) -> None:
        self._is_decoupled: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *settings: Any) -> None:
        self._is_decoupled[optimizer] = bool(settings[5])

    def destroy_adam(self, optimizer: int) -> None:
        self._is_decoupled.pop(optimizer, None)

    def adam_update(self, optimizer: int, step: int, *rest: Any) -> None:
        _adam_step(rest[6:], step, rest[:5], self._is_decoupled[optimizer], bool(rest[5]))

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


_KERNELS = {"fused_adam": _FusedAdam(), "cpu_adam": _CpuAdam()}


def _load(builder: Any, *_: Any, **__: Any) -> Any:
    return _KERNELS.get(builder.name) or refuse(f"DeepSpeed's {builder.name} kernels")


def _patch_builders(module: Any) -> None:
    module.OpBuilder.load = _load
    # It would ask nvcc, for each kernel that there is, as soon as it is imported.
    module.installed_cuda_version = lambda name="": tuple(map(int, (torch.version.cuda or "12.0").split(".")[:2]))


def _patch_accelerator(module: Any) -> None:
    @wrap(module.CUDA_Accelerator, "on_accelerator")
    def _(original: Function) -> Function:
        return lambda self, tensor: bool(node.used) and tensor.is_cpu


def install() -> None:
    when_imported("deepspeed.ops.op_builder.builder", _patch_builders)
    when_imported("deepspeed.accelerator.cuda_accelerator", _patch_accelerator)

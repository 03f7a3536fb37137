"""Makes a model's output for a sample depend on nothing but that sample and the weights.

Call these as the process starts. They change torch's functions, so the job's `train()` and `eval()` cannot undo them.
"""

from __future__ import annotations

import functools
import os
import sys

from distlab.probe.patching import after_call, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# Stochastic depth and its relatives, which draw their own masks. Each returns its input when it is not training.
_DROPPING_LAYERS = ("droppath", "stochasticdepth", "dropblock", "dropconnect", "dropout")


def stay_eager() -> None:
    """Compiled code would pass by the probes, and compiling takes longer than a whole experiment."""
    when_imported("torch._dynamo", _stay_eager)


def _stay_eager(dynamo: Any) -> None:
    if set_stance := getattr(sys.modules["torch"].compiler, "set_stance", None):
        set_stance("force_eager")
    else:
        dynamo.config.disable = True


def turn_tf32_off() -> None:
    """With it, as with autocast, a sample's output depends on the size of its batch. Convolutions use it by default."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


@functools.cache
def turn_dropout_off() -> None:
    """As a layer and as a function, inside attention and recurrent layers, and as stochastic depth."""
    when_imported("torch", _turn_dropout_off)


@functools.cache
def freeze_batch_norm() -> None:
    """Norms use their running statistics, and never change them. One that keeps none takes mean 0 and variance 1."""
    when_imported("torch", _freeze_batch_norm)


def _turn_dropout_off(torch: Any) -> None:
    for name in (*_DROPOUTS, *(f"{each}_" for each in _DROPOUTS)):
        for holder in (torch, torch._VF):
            _force(torch, holder, name, p=(1, 0.0))
    _force(torch, torch.nn.functional, "scaled_dot_product_attention", dropout_p=(4, 0.0))
    _force(torch, torch.nn.functional, "rrelu", training=(3, False))
    # These hand their rate to native code, as does any layer that TorchScript compiles.
    after_call(torch.nn.RNNBase, "__init__", lambda _, layer, /, *args, **kwargs: setattr(layer, "dropout", 0.0))
    layers = torch.nn.modules.dropout._DropoutNd
    after_call(layers, "__init__", lambda _, layer, /, *args, **kwargs: setattr(layer, "p", 0.0))
    after_call(torch.nn.Module, "__init__", _keep_from_dropping)
    after_call(torch.nn.Module, "train", _keep_from_dropping)


def _keep_from_dropping(_: object, layer: Any, /, *args: object, **kwargs: object) -> None:
    name = type(layer).__name__.lower().removesuffix("1d").removesuffix("2d").removesuffix("3d")
    if name.endswith(_DROPPING_LAYERS) and not layer._modules and not layer._parameters:
        layer.training = False


def _freeze_batch_norm(torch: Any) -> None:
    functional = torch.nn.functional
    batch_norm, synchronised = functional.batch_norm, torch.nn.SyncBatchNorm.forward

    def frozen(
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if running_mean is None or running_var is None:
            running_mean = (input if weight is None else weight).new_zeros(input.shape[1])
            running_var = running_mean + 1
        # DDP's next broadcast of the buffers must not change what the backward pass has saved.
        return batch_norm(input, running_mean.clone(), running_var.clone(), weight, bias, False, 0.0, eps)

    def forward(layer: Any, input: Any) -> Any:
        was_training, layer.training = layer.training, False
        try:
            return synchronised(layer, input)
        finally:
            layer.training = was_training

    _put(torch, functional, "batch_norm", frozen)
    _put(torch, torch.nn.SyncBatchNorm, "forward", forward)
    _force(torch, functional, "instance_norm", momentum=(6, 0.0))


def _force(torch: Any, holder: Any, name: str, **argument: tuple[int, object]) -> None:
    """Fixes one argument of a function, given as `keyword=(place, value)`."""
    original = getattr(holder, name)
    ((keyword, (place, value)),) = argument.items()

    def forced(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place:
            return original(*args[:place], value, *args[place + 1 :], **kwargs)
        return original(*args, **{**kwargs, keyword: value})

    _put(torch, holder, name, forced)


def _put(torch: Any, holder: Any, name: str, replacement: Callable[..., Any]) -> None:
    """TorchScript cannot compile a replacement, so it gets the original."""
    original, builtins = getattr(holder, name), torch.jit._builtins
    functools.update_wrapper(replacement, original)
    if operator := builtins._find_builtin(original):
        builtins._register_builtin(replacement, operator)
    else:
        vars(replacement)["__prepare_scriptable__"] = lambda: original
    setattr(holder, name, replacement)

"""The wrappers and layers that insist on a GPU: DDP, FSDP, SyncBatchNorm and `torch.compile`."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

from distlab.probe.gpus.devices import CPU, node
from distlab.probe.gpus.groups import claim_gpu
from distlab.probe.gpus.patching import Function, job_is_asking, returning, wrap
from distlab.probe.patching import when_imported


def _ddp_on_cpu(original: Function) -> Function:
    def init(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        indices = [node.index(device) for device in device_ids or ()]
        if output_device is not None:
            node.index(output_device)
        if node.used and dist.is_initialized():
            mesh = kwargs.get("device_mesh")
            group = mesh.get_group(0) if mesh else kwargs.get("process_group") or dist.group.WORLD
            claim_gpu(group, node.only_gpu())
        # DDP itself refuses more than one.
        original(self, module, device_ids if len(indices) > 1 else None, None, *args, **kwargs)
        self.device_ids = indices or None

    return init


def _device_ids(self: Any) -> Any:
    return vars(self).get("device_ids") if job_is_asking() else None


def _patch_fsdp(module: Any) -> None:
    @wrap(module.FullyShardedDataParallel, "__init__")
    def _(original: Function) -> Function:
        def init(self: Any, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
            node.place(device_id)
            original(self, *args, device_id=CPU, **kwargs)

        return init


def _patch_hybrid_sharding(module: Any) -> None:
    """It shards over a node's devices. With the one CPU it would not shard, and then average no gradients either."""

    @wrap(module, "_init_intra_and_inter_node_groups")
    def _(original: Function) -> Function:
        return lambda group, devices_per_node: original(group, len(node.visible()) or devices_per_node)


def _patch_offloading(module: Any) -> None:
    """`to_cpu` frees the parameter that it has moved, so the move must be a copy."""

    @wrap(module.FlatParamHandle, "flat_param_to")
    def _(original: Function) -> Function:
        def flat_param_to(self: Any, *args: Any, **kwargs: Any) -> None:
            if sys._getframe(1).f_code.co_name == "to_cpu":
                kwargs["copy"] = True
            original(self, *args, **kwargs)

        return flat_param_to


class _SumOverRanks(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _SumOverRanks.apply(gradient, context.group), None


def _sync_batch_norm(self: Any, input: Any) -> Any:
    """Normalises over the batches of all ranks, with one collective each way as the real layer has."""
    group = self.process_group
    if not (self.training and dist.is_initialized() and dist.get_world_size(group) > 1):
        return torch.nn.modules.batchnorm._BatchNorm.forward(self, input)
    self._check_input_dim(input)
    channels, others = input.shape[1], [0, *range(2, input.dim())]
    wide = input.double()
    local = torch.cat([wide.sum(others), wide.square().sum(others), wide.new_tensor([wide.numel() / channels])])
    sums, squares, count = _SumOverRanks.apply(local, group).split(channels)
    mean = sums / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            weight = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean), weight)
            self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var), weight)
    shape = [channels] + [1] * (input.dim() - 2)
    output = (wide - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)
    if self.weight is not None:
        output = output * self.weight.view(shape)
    if self.bias is not None:
        output = output + self.bias.view(shape)
    return output.to(input.dtype)


def _eagerly(model: Any) -> Any:
    # A compiled module keeps its wrapper, and with it the "_orig_mod." in its checkpoints' keys.
    return torch.compiler.disable(model) if isinstance(model, torch.nn.Module) else model


def _compile(original: Function) -> Function:
    def compile(model: Any = None, **options: Any) -> Any:
        # `torch.cond` and the like work only when traced, which needs no compiler.
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        if caller.startswith("torch._higher_order_ops"):
            return original(model, **options)
        return _eagerly if model is None else _eagerly(model)

    return compile


def _patch_accelerate(operations: Any) -> None:
    """Accelerate's debug mode compares each tensor's device with its own."""

    @wrap(operations, "find_device")
    def _(original: Function) -> Function:
        def find_device(data: Any) -> Any:
            found = original(data)
            return torch.device("cuda", node.current) if found == CPU and node.used else found

        return find_device


def install() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "__init__")(_ddp_on_cpu)
    ddp.device_ids = property(_device_ids, lambda self, value: vars(self).update(device_ids=value))
    ddp._passing_sync_batchnorm_handle = returning()
    torch.nn.SyncBatchNorm.forward = _sync_batch_norm
    wrap(torch, "compile")(_compile)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _patch_fsdp)
    when_imported("torch.distributed.fsdp._init_utils", _patch_hybrid_sharding)
    when_imported("torch.distributed.fsdp._flat_param", _patch_offloading)
    when_imported("accelerate.utils.operations", _patch_accelerate)

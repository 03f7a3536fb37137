"""NCCL's calls, made of gloo's. Each stays one call and does not block, so that ranks wait where they really would."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from distlab.probe.gpus import cpu_tensors, groups, nccl_rules
from distlab.probe.gpus.nccl_values import carried, flat, is_as_in_gloo, reduction, write
from distlab.probe.gpus.nccl_works import Then, in_order
from distlab.probe.gpus.patching import Function, wrap
from distlab.probe.gpus.residence import is_dense
from distlab.probe.torch import group_calls

_native: Any = getattr(torch._C, "_distributed_c10d", None)
_gloo: dict[str, Function] = {}
"""The methods of `ProcessGroup`, as they were."""
_sent_to_self: dict[Any, deque[Any]] = defaultdict(deque)


class _Unchecked:
    """A group that also has gloo for the CPU refuses nothing, since the lab cannot tell which would get a tensor."""

    def __getattr__(self, _: str) -> Function:
        return lambda *_: None


def _rules(group: Any) -> Any:
    return nccl_rules if groups.is_nccl_alone(group) else _Unchecked()


def _like(kind: Any, given: Any, **changes: Any) -> Any:
    """Options of some kind, with the timeout and the root of the job's."""
    options = kind()
    for name in ("timeout", "rootRank"):
        if hasattr(given, name) and hasattr(options, name):
            setattr(options, name, getattr(given, name))
    for name, value in changes.items():
        setattr(options, name, value)
    return options


def _name_of_op(options: Any) -> str:
    return options.reduceOp.op.name if options else "SUM"


def _reduce(group: Any, given: Any, options: Any, keep: Callable[[Any], object], method: str = "allreduce") -> Any:
    """Reduces a copy, and has `keep` take the result."""
    name = _name_of_op(options)
    _rules(group).check_reduction(given, name)
    factor = options.reduceOp.__getstate__()[1] if name == "PREMUL_SUM" else None
    plan = reduction(name, given.data, group.size(), factor)
    values = plan.before(given.data) if plan.before else given.data.clone()
    kind = _native.ReduceOptions if method == "reduce" else _native.AllreduceOptions
    work = _gloo[method](group, [carried(values)], _like(kind, options, reduceOp=getattr(dist.ReduceOp, plan.op)))
    return work, lambda: keep(plan.after(values) if plan.after else values)


def _allreduce(group: Any, tensors: list[Any], options: Any = None) -> Any:
    tensor, name = tensors[0], _name_of_op(options)
    _rules(group).check_reduction(tensor, name)
    _rules(group).check_tensor(tensor)
    if tensor.is_sparse or is_as_in_gloo(name, tensor.dtype):
        return _gloo["allreduce"](group, tensors, *filter(None, [options]))
    work, finish = _reduce(group, tensor, options, functools.partial(write, tensor))
    return Then([work], tensors, finish)


def _allreduce_coalesced(group: Any, tensors: list[Any], options: Any = None) -> Any:
    return Then(
        [_allreduce(group, [each], _like(_native.AllreduceOptions, options, **_op(options))) for each in tensors],
        tensors,
    )


def _op(options: Any) -> dict[str, Any]:
    return {"reduceOp": options.reduceOp} if options else {}


def _reduce_to_root(group: Any, tensors: list[Any], options: Any = None) -> Any:
    """gloo would leave partial results in the other ranks' tensors."""
    _rules(group).check_tensor(tensors[0])
    is_root = group.rank() == (options.rootRank if options else 0)
    work, finish = _reduce(
        group, tensors[0], options, lambda total: write(tensors[0], total) if is_root else None, "reduce"
    )
    return Then([work], tensors, finish)


def _reduce_and_keep(group: Any, output: Any, whole: Any, start: int, options: Any) -> Any:
    work, finish = _reduce(group, whole, options, lambda total: write(output, total[start : start + output.numel()]))
    return Then([work], [output], finish)


def _reduce_scatter_single(group: Any, output: Any, whole: Any, options: Any = None) -> Any:
    nccl_rules.check_scattering(whole, output, group.size())
    # torch lets a transposed tensor through here, and NCCL reads it in the order of its memory.
    memory = flat(whole) if is_dense(whole) and groups.is_nccl_alone(group) else whole.data.reshape(-1)
    return _reduce_and_keep(group, output, memory, group.rank() * output.numel(), options)


def _reduce_scatter(group: Any, outputs: list[Any], inputs: list[list[Any]], options: Any = None) -> Any:
    _rules(group).check_tensor(outputs[0])
    start = sum(each.numel() for each in inputs[0][: group.rank()])
    return _reduce_and_keep(group, outputs[0], _joined(inputs[0]).view(outputs[0].dtype), start, options)


def _joined(parts: list[Any]) -> Any:
    return torch.cat([carried(each).data.reshape(-1) for each in parts])


def _all_gather_single(group: Any, whole: Any, part: Any, options: Any = None) -> Any:
    """NCCL counts elements, while gloo wants the ranks' parts joined along the first dimension."""
    _rules(group).check_gathering(whole, part, group.size())
    if is_dense(whole) and is_dense(part):
        whole, part = flat(carried(whole)), flat(carried(part))
    return _gloo["_allgather_base"](group, whole, part, *filter(None, [options]))


def _allgather(group: Any, outputs: list[list[Any]], inputs: list[Any], options: Any = None) -> Any:
    parts, own = [carried(each) for each in outputs[0]], carried(inputs[0])
    _rules(group).check_tensor(inputs[0])
    if len({each.shape for each in parts}) == 1:
        own = own.data.reshape(parts[0].shape) if own.numel() == parts[0].numel() else own
        return _gloo["allgather"](group, [parts], [own], *filter(None, [options]))
    # NCCL gathers tensors of different sizes by one broadcast from each rank.
    write(parts[group.rank()], own.data.contiguous())
    roots = (_like(_native.BroadcastOptions, options, rootRank=rank) for rank in range(len(parts)))
    return Then([_gloo["broadcast"](group, [part], root) for part, root in zip(parts, roots, strict=True)], outputs[0])


def _all_to_all(group: Any, outputs: list[Any], inputs: list[Any], options: Any = None) -> Any:
    for each in (*inputs, *outputs):
        _rules(group).check_tensor(each)
    sent, targets = _joined(inputs), [carried(each) for each in outputs]
    sizes = [[carried(each).numel() for each in side] for side in (outputs, inputs)]
    received = sent.new_empty(sum(sizes[0]))
    work = _gloo["alltoall_base"](group, received, sent, *sizes, _like(_native.AllToAllOptions, options))
    return Then([work], outputs, lambda: list(map(write, targets, received.split(sizes[0]))))


def _all_to_all_single(group: Any, output: Any, given: Any, *rest: Any) -> Any:
    _rules(group).check_tensor(output)
    _rules(group).check_tensor(given)
    return _gloo["alltoall_base"](group, carried(output), carried(given), *rest)


def _broadcast(group: Any, tensors: list[Any], *options: Any) -> Any:
    _rules(group).check_tensor(tensors[0])
    return _gloo["broadcast"](group, [carried(each) for each in tensors], *options)


def _gather(group: Any, outputs: list[list[Any]], inputs: list[Any], *options: Any) -> Any:
    _rules(group).check_tensor(inputs[0])
    return _gloo["gather"](group, [list(map(carried, each)) for each in outputs], [carried(inputs[0])], *options)


def _scatter(group: Any, outputs: list[Any], inputs: list[list[Any]], *options: Any) -> Any:
    _rules(group).check_dtype(outputs[0])
    return _gloo["scatter"](group, [carried(outputs[0])], [list(map(carried, each)) for each in inputs], *options)


def _transfer(method: str, group: Any, tensors: list[Any], peer: int, tag: int) -> Any:
    """NCCL ignores tags, and in a batch a rank may send to itself."""
    _rules(group).check_message(tensors[0])
    memory = flat(carried(tensors[0])) if is_dense(tensors[0]) else tensors[0]
    if peer != group.rank():
        return _gloo[method](group, [memory], peer, 0 if groups.is_nccl_alone(group) else tag)
    if method == "send":
        _sent_to_self[group].append(memory.clone())
        return Then([], tensors)
    return Then([], tensors, lambda: write(memory, _sent_to_self[group].popleft()))


def _one_by_one(call: Function) -> Function:
    def coalesced(group: Any, outputs: list[Any], inputs: list[Any], options: Any = None) -> Any:
        return Then([call(group, *pair, options) for pair in zip(outputs, inputs, strict=True)], outputs)

    return coalesced


def _gloo_only(method: str, name: str) -> Function:
    def refusal(group: Any, *args: Any) -> Any:
        if groups.is_nccl_alone(group):
            raise NotImplementedError(f"ProcessGroupNCCL does not support {name}")
        return _gloo[method](group, *args)

    return refusal


# Under all the names that they have had, with the types of the first arguments in the form that torch.distributed uses.
_CALLS: dict[str, tuple[Function, tuple[type, ...]]] = {
    "allreduce": (_allreduce, (list,)),
    "allreduce_coalesced": (_allreduce_coalesced, (list,)),
    "reduce": (_reduce_to_root, (list,)),
    "reduce_scatter": (_reduce_scatter, (list, list)),
    "_reduce_scatter_base reduce_scatter_single": (_reduce_scatter_single, (object, object)),
    "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": (
        _one_by_one(_reduce_scatter_single),
        (list, list),
    ),
    "allgather": (_allgather, (list, list)),
    "_allgather_base all_gather_single": (_all_gather_single, (object, object)),
    "allgather_into_tensor_coalesced all_gather_single_coalesced": (_one_by_one(_all_gather_single), (list, list)),
    "allgather_coalesced": (_gloo_only("allgather_coalesced", "allgather_coalesced"), (list, list)),
    "alltoall": (_all_to_all, (list, list)),
    "alltoall_base all_to_all_single": (_all_to_all_single, (object, object, object, object)),
    "broadcast": (_broadcast, (list,)),
    "gather": (_gather, (list, list)),
    "scatter": (_scatter, (list, list)),
    "send": (functools.partial(_transfer, "send"), (list, object, object)),
    "recv": (functools.partial(_transfer, "recv"), (list, object, object)),
    "recv_anysource": (_gloo_only("recv_anysource", "recvAnysource"), (list, object)),
}


# These have streams of their own.
_MESSAGES = ("send", "recv", "recv_anysource")


def _in_nccl_groups(call: Function, leading: tuple[type, ...], is_message: bool, original: Function) -> Function:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if not groups.is_nccl(group):
            return original(group, *args, **kwargs)
        groups.claim_only_gpu(group)
        given = (*args, kwargs["opts"]) if kwargs.keys() == {"opts"} else args
        if call is _allreduce and given and isinstance(given[-1], dist.ReduceOp | dist.ReduceOp.RedOpType):
            tensors = given[0] if isinstance(given[0], list) else [given[0]]
            given = (tensors, _like(_native.AllreduceOptions, None, reduceOp=given[-1]))
        has_the_usual_form = (
            kwargs.keys() <= {"opts"}
            and len(given) >= len(leading)
            and all(map(isinstance, given, leading))
            and all(type(each).__name__.endswith("Options") for each in given[len(leading) :])
        )
        if not has_the_usual_form:
            return original(group, *args, **kwargs)
        if groups.is_nccl_alone(group):
            cpu_tensors.refuse_if_given_one()
        is_first = not is_message and groups.has_yet_to_connect(group)
        work = call(group, *given)
        if is_first:
            work.wait()
        return work if is_message else in_order(group, work)

    return collective


def install() -> None:
    if not dist.is_available():
        return
    beneath = group_calls.beneath_listeners(dist.ProcessGroup)
    for names, (call, leading) in _CALLS.items():
        for name in names.split():
            holder = beneath if hasattr(beneath, name) else dist.ProcessGroup
            if hasattr(holder, name):
                _gloo[name] = getattr(holder, name)
                wrap(holder, name)(functools.partial(_in_nccl_groups, call, leading, name in _MESSAGES))

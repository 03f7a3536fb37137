"""The attention kernels that only GPUs have, in plain operations that autograd can follow."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from distlab.probe.gpus.limits import refuse
from distlab.probe.gpus.patching import Function, wrap
from distlab.probe.patching import when_imported


def _attend(
    query: Any, key: Any, value: Any, scale: float | None, modify: Callable[[Any], Any]
) -> tuple[Any, Any, Any]:
    """The output, and each row's log-sum-exp and highest score. Heads are the third dimension from the end."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3).to(wide) for each in (key, value))
    scores = modify(query.to(wide) @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale))
    # A row that may attend to nothing gives zeros, and no NaN in its gradient.
    is_empty = scores.isneginf().all(-1, keepdim=True)
    safe = scores.masked_fill(is_empty, 0)
    output = safe.softmax(-1).masked_fill(is_empty, 0) @ value
    log_sums = safe.logsumexp(-1).masked_fill(is_empty.squeeze(-1), -math.inf)
    return output.to(query.dtype), log_sums, scores.detach().amax(-1)


def _by_name(original: Function, imitation: Function) -> Function:
    """Hands over all arguments by name, since their order differs between releases."""
    signature = inspect.signature(original)
    return lambda *args, **kwargs: imitation(**signature.bind(*args, **kwargs).arguments)


def _patch_flex(flex: Any) -> None:
    def modified(scores: Any, score_mod: Any, block_mask: Any) -> Any:
        if score_mod is not None:
            with _indexing_inside_vmap():
                indices = (torch.arange(size) for size in scores.shape)
                scores = flex._vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *indices)
        if block_mask is None:
            return scores
        rows, columns = scores.shape[-2:]
        blocks = block_mask.to_dense().bool()
        in_a_block = blocks[..., torch.arange(rows) // block_mask.BLOCK_SIZE[0], :]
        in_a_block = in_a_block[..., torch.arange(columns) // block_mask.BLOCK_SIZE[1]]
        return scores.masked_fill(
            ~(in_a_block & flex.create_mask(block_mask.mask_mod, *scores.shape, "cpu")), -math.inf
        )

    def flex_attention(query: Any, key: Any, value: Any, **given: Any) -> Any:
        if query.size(-3) != key.size(-3) and not given.get("enable_gqa"):
            raise ValueError("Expect query and key/value to have the same number of heads. Try setting enable_gqa=True")
        output, log_sums, highest = _attend(
            query,
            key,
            value,
            given.get("scale"),
            lambda each: modified(each, given.get("score_mod"), given.get("block_mask")),
        )
        if (wanted := given.get("return_aux")) is not None:
            return output, flex.AuxOutput(
                lse=log_sums if wanted.lse else None, max_scores=highest if wanted.max_scores else None
            )
        return (output, log_sums) if given.get("return_lse") else output

    wrap(flex, "flex_attention")(lambda original: _by_name(original, flex_attention))


def _indexing_inside_vmap() -> Any:
    import torch._dynamo._trace_wrapped_higher_order_op as newer
    import torch._higher_order_ops.flex_attention as older

    return (getattr(newer, "TransformGetItemToIndex", None) or older.TransformGetItemToIndex)()


def _varlen_attn(query: Any, key: Any, value: Any, cu_seq_q: Any, cu_seq_k: Any, **given: Any) -> Any:
    """Sequences lie end to end along the first dimension."""
    if given.get("block_table") is not None or given.get("seqused_k") is not None:
        refuse("varlen_attn with a cache of keys")
    before, after = given.get("window_size", (-1, 0 if given.get("is_causal") else -1))

    def windowed(scores: Any) -> Any:
        rows, columns = scores.shape[-2:]
        ahead = torch.arange(columns) - torch.arange(columns - rows, columns).unsqueeze(1)
        return scores.masked_fill(((ahead > after) & (after >= 0)) | ((-ahead > before) & (before >= 0)), -math.inf)

    output, log_sums = query.new_zeros(*query.shape[:2], value.size(2)), torch.zeros(query.size(1), query.size(0))
    spans = ([slice(*pair) for pair in itertools.pairwise(each.tolist())] for each in (cu_seq_q, cu_seq_k))
    for asking, asked in zip(*spans, strict=True):
        if asking.start < asking.stop and asked.start < asked.stop:
            heads = (each.transpose(0, 1) for each in (query[asking], key[asked], value[asked]))
            part, log_sums[:, asking], _ = _attend(next(heads), next(heads), next(heads), given.get("scale"), windowed)
            output[asking] = part.transpose(0, 1)
    return (output, log_sums) if getattr(given.get("return_aux"), "lse", False) else output


def _patch_varlen(varlen: Any) -> None:
    wrap(varlen, "varlen_attn")(lambda original: _by_name(original, _varlen_attn))


def install() -> None:
    # A job may allow only back ends that the CPU lacks.
    wrap(torch._C, "_set_sdp_use_math")(lambda original: lambda enabled: original(True))
    when_imported("torch.nn.attention.flex_attention", _patch_flex)
    when_imported("torch.nn.attention.varlen", _patch_varlen)

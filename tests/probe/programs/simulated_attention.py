"""The attention kernels of GPUs, against torch's plain one, forwards and backwards."""

import os

import torch
from distlab.probe import gpus
from support.forked_ranks import capture_events, main
from torch.nn.functional import scaled_dot_product_attention as plain


def inputs(*shape, heads):
    os.environ["CXX"] = "/no/compiler"
    torch.manual_seed(0)
    return [torch.randn(shape[0], count, *shape[1:], device="cuda", requires_grad=True) for count in heads]


def assert_same(actual, expected, tensors):
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(each.square().sum(), tensors) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def case_flex(rank):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, value = inputs(2, 140, 8, heads=(4, 2, 2))
    slopes, places = torch.rand(4, device="cuda", requires_grad=True), torch.arange(140, device="cuda")
    documents = places // 50

    def is_visible(batch, head, row, column):
        return (row >= column) & (documents[row] == documents[column])

    def sloped(score, batch, head, row, column):
        return score + slopes[head] * (column - row)

    mask = torch.compile(create_block_mask)(is_visible, None, None, 140, 140, device="cuda")
    actual = torch.compile(flex_attention)(query, key, value, sloped, mask, enable_gqa=True)
    bias = (slopes.view(4, 1, 1) * (places - places[:, None])).masked_fill(
        ~is_visible(0, 0, places[:, None], places), -torch.inf
    )
    assert_same(actual, plain(query, key, value, bias, enable_gqa=True), [query, key, value, slopes])


def case_flex_with_rows_that_see_nothing(rank):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, value = inputs(1, 4, 8, heads=(1, 1, 1))
    mask = create_block_mask(lambda batch, head, row, column: row > column, 1, 1, 4, 4, device="cuda")
    output, log_sums = flex_attention(query, key, value, block_mask=mask, scale=1.0, return_lse=True)
    output.sum().backward()
    assert not output[0, 0, 0].any() and query.grad.isfinite().all() and log_sums[0, 0, 0] == -torch.inf
    torch.testing.assert_close(log_sums[0, 0, 1], query[0, 0, 1] @ key[0, 0, 0])


def case_varlen(rank):
    from torch.nn.attention.varlen import varlen_attn

    tensors = inputs(7, 8, heads=(2, 2, 2))
    ends = torch.tensor([0, 3, 7], device="cuda", dtype=torch.int32)
    parts = zip(*(each.transpose(0, 1).split([3, 4], 1) for each in tensors), strict=True)
    expected = torch.cat([plain(*each, is_causal=True) for each in parts], 1).transpose(0, 1)
    assert_same(varlen_attn(*tensors, ends, ends, 4, 4, window_size=(-1, 0)), expected, tensors)


capture_events()
main(globals(), prepare=lambda: gpus.install(1))

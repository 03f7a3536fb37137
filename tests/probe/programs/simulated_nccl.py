"""NCCL's results and refusals, on two simulated GPUs. `make test-gpu` holds real NCCL to the same cases."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from distlab.probe import gpus
from support.forked_ranks import capture_events, leave_group, main, ranks
from torch.distributed import ReduceOp

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NUMBERS = (torch.int8, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double)
COPIED = (*NUMBERS, *FLOAT8, torch.float8_e4m3fnuz, torch.bool)


def join(rank, backend="nccl", is_bound=False):
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(backend, device_id=device if is_bound else None)


def gpu(values, dtype=torch.float):
    return torch.tensor(values, device="cuda").to(dtype)


def listed(*tensors):
    return [each.double().tolist() for each in tensors]


@ranks(2)
def case_reductions(rank):
    join(rank)
    results = {"SUM": [4, 6], "PRODUCT": [3, 8], "MIN": [1, 2], "MAX": [3, 4], "AVG": [2, 3]}
    for dtype in (*NUMBERS, *FLOAT8):
        for name, expected in results.items():
            op, own = getattr(ReduceOp, name), [[1, 4], [3, 2]][rank]
            everywhere, at_root, whole, parts = (gpu(own, dtype) for _ in range(4))
            single, of_list = gpu([0], dtype), gpu([0], dtype)
            dist.all_reduce(everywhere, op)
            dist.reduce(at_root, 1, op)
            dist.reduce_scatter_tensor(single, whole, op)
            dist.reduce_scatter(of_list, list(parts.split(1)), op, async_op=True).wait()
            share = [expected[rank]]
            wanted = [expected, [own, expected][rank], share, share, own, own]
            assert listed(everywhere, at_root, single, of_list, whole, parts) == wanted, (dtype, name)
    leave_group()


@ranks(2)
def case_means_and_scaled_sums(rank):
    join(rank)
    counts, large = gpu([rank + 1, -rank - 1], torch.long), gpu([60000], torch.half)
    assert listed(*dist.all_reduce(counts, ReduceOp.AVG, async_op=True).get_future().wait()) == [[1, -1]]
    dist.all_reduce(large, ReduceOp.AVG)
    assert listed(counts, large) == [[1, -1], [60000]]
    for factor in (0.25, gpu([0.25])):
        values = gpu([4, 8 * rank])
        dist.all_reduce(values, dist._make_nccl_premul_sum(factor))
        assert listed(values) == [[2, 2]]
    flags, waves = gpu([rank, 1, 0], torch.bool), gpu([1j * rank], torch.cfloat)
    dist.all_reduce(flags)
    dist.all_reduce(waves, ReduceOp.AVG)
    assert (flags.view(torch.uint8).tolist(), waves.item()) == ([1, 1, 0], 0.5j)
    with torch.inference_mode():
        loss = gpu(rank)
    dist.all_reduce(loss, ReduceOp.AVG)
    assert loss.item() == 0.5
    leave_group()


@ranks(2)
def case_extremes_pass_over_nans(rank):
    join(rank)
    nan = float("nan")
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double):
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            dist.all_reduce(values := gpu([[nan, 1, nan], [2, nan, nan]][rank], dtype), op)
            assert str(listed(values)) == "[[2.0, 1.0, nan]]", (dtype, op)
    assert listed(functional.all_reduce(gpu([[nan], [2]][rank]), "max", dist.group.WORLD)) == [[2]]
    leave_group()


@ranks(2)
def case_a_transposed_tensor_is_scattered_as_it_lies_in_memory(rank):
    join(rank)
    dist.reduce_scatter_tensor(share := gpu([0, 0]), gpu([[1, 2], [3, 4]]).t())
    assert listed(share) == [[[2, 4], [6, 8]][rank]]
    leave_group()


@ranks(2)
def case_copies(rank):
    join(rank)
    for dtype in COPIED:
        own, both = gpu([rank], dtype), gpu([0, 1], dtype)
        sent, whole, swapped, scattered = own.clone(), gpu([1, 0], dtype), gpu([1, 0], dtype), gpu([1 - rank], dtype)
        gathered, at_root = ([gpu([1], dtype), gpu([0], dtype)] for _ in range(2))
        dist.broadcast(sent, 1)
        dist.all_gather_into_tensor(whole, own)
        dist.all_to_all_single(swapped, both)
        dist.all_gather(gathered, own[0])
        dist.gather(own, at_root if rank == 0 else None)
        dist.scatter(scattered, list(both.split(1)) if rank == 0 else None)
        assert listed(sent, whole, swapped, scattered, *gathered) == [[1], [0, 1], [rank] * 2, [rank], [0], [1]], dtype
        assert rank or listed(*at_root) == [[0], [1]]
        dist.send(own, 0) if rank else dist.recv(own, 1)
        assert listed(own) == [[1]]
    leave_group()


@ranks(2)
def case_uneven_parts(rank):
    join(rank)
    received = [gpu([0]), gpu([[0, 0]])]
    dist.all_to_all(received, [gpu([10 * rank + peer] * (rank + 1)) for peer in range(2)])
    share = gpu([0] * (rank + 1))
    dist.reduce_scatter(share, [gpu([1]), gpu([2, rank])])
    assert listed(*received, share) == [[rank], [[10 + rank] * 2], [[2], [4, 1]][rank]]
    leave_group()


@ranks(2)
def case_the_first_call_waits_for_all_ranks(rank):
    join(rank)
    value = gpu([1])
    if rank:
        time.sleep(1)
        Path("came").touch()
    work = dist.all_reduce(value, async_op=True)
    assert Path("came").exists() and work.wait() and value.item() == 2
    leave_group()


@ranks(2)
def case_calls_do_not_block(rank):
    """Each rank makes the next call only once the other's has returned."""
    join(rank)
    host, mean = dist.new_group(backend="gloo"), gpu([3 * rank], torch.long)
    dist.all_reduce(mean.clone(), ReduceOp.AVG)
    if rank:
        dist.barrier(host)
    work = dist.all_reduce(mean, ReduceOp.AVG, async_op=True)
    if not rank:
        assert not work.is_completed()
        dist.barrier(host)
    assert work.wait() and mean.item() == 1
    leave_group()


@ranks(2)
def case_calls_complete_in_their_order(rank):
    join(rank)
    waits = (lambda last: last.wait(), lambda _: dist.barrier(), lambda _: torch.cuda.synchronize())
    for wait in (*waits, lambda _: dist.all_reduce(gpu([0]))):
        large, means = torch.ones(1 << 20, device="cuda"), [gpu([rank + 1]) for _ in range(3)]
        dist.all_reduce(large, async_op=True)
        wait([dist.all_reduce(each, ReduceOp.AVG, async_op=True) for each in means][-1])
        assert listed(*means, large.min()) == [[1.5], [1.5], [1.5], 2]
    own, later = gpu([rank]), gpu([rank])
    future = dist.group.WORLD.allreduce([own], ReduceOp.AVG).get_future()
    future.then(lambda _: dist.all_reduce(later)).wait()
    torch.cuda.synchronize()  # The callback has a stream of its own.
    assert listed(own, later) == [[0.5], [1]]
    leave_group()


@ranks(2)
def case_in_inference_mode(rank):
    join(rank)
    with torch.inference_mode():
        whole, parts = gpu([9, 9]), [gpu([9]), gpu([9])]
        dist.all_gather_into_tensor(whole, gpu([rank]))
        dist.all_gather(parts, gpu([rank]))
    assert listed(whole, *parts) == [[0, 1], [0], [1]]
    leave_group()


@ranks(2)
def case_split_group_needs_a_device(rank):
    join(rank)
    with pytest.raises(RuntimeError, match="No device associated with the default pg"):
        dist.split_group(split_ranks=[[0, 1]])
    leave_group()


@ranks(2)
def case_split_group(rank):
    join(rank, is_bound=True)
    second_alone, both, value = dist.split_group(split_ranks=[[1]]), dist.split_group(split_ranks=[[0, 1]]), gpu([rank])
    dist.all_reduce(value, ReduceOp.AVG, both)
    assert (value.item(), dist.get_backend(both), isinstance(second_alone, dist.ProcessGroup)) == (
        0.5,
        "nccl",
        rank == 1,
    )
    leave_group()


@ranks(2)
def case_messages(rank):
    join(rank)
    turned, own, mine = gpu([[1, 2], [3, 4]] if rank else [[0, 0], [0, 0]]).t(), gpu([rank + 5]), gpu([0])
    dist.send(turned, 0, tag=7) if rank else dist.recv(turned, 1, tag=8)
    if torch.__version__ >= "2.8":
        batch = [dist.P2POp(dist.irecv, mine, rank), dist.P2POp(dist.isend, own, rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and mine.item() == rank + 5
    assert listed(turned) == [[[1, 3], [2, 4]]]
    leave_group()


@ranks(2)
def case_functional_collectives(rank):
    join(rank)
    world = dist.group.WORLD
    means = [functional.all_reduce(gpu([rank + 1], dtype), "avg", world) for dtype in (torch.float, torch.long)]
    share = functional.reduce_scatter_tensor(gpu([rank, 4]), "avg", 0, world)
    assert listed(functional.reduce_scatter_tensor(gpu([1 + rank, 2]), "max", 0, world)) == [[2]]
    (part,) = functional.reduce_scatter_tensor_coalesced([gpu([rank, rank])], "avg", [0], world)
    changed = torch.ops._c10d_functional.all_reduce_(gpu([rank]), "avg", world.group_name)
    dist.all_reduce(again := functional.all_reduce(gpu([rank]), "sum", world), ReduceOp.AVG)
    assert listed(part, changed, again) == [[0.5], [0.5], [1]]
    gathered = functional.all_gather_tensor(gpu([rank], FLOAT8[0]), 0, world)
    assert listed(*means, share, gathered) == [[1.5], [1], [[0.5], [4]][rank], [0, 1]]
    leave_group()


@ranks(2)
def case_refusals(rank):
    join(rank)
    matrix, whole = gpu([[1, 2], [3, 4]]), gpu([0, 0, 0, 0])
    refused = {
        "Tensors must be contiguous": [
            lambda: dist.all_reduce(matrix[:, 0]),
            lambda: dist.broadcast(matrix.t(), 0),
            lambda: dist.all_gather_into_tensor(whole, matrix[:, 0]),
            lambda: dist.gather(matrix.t(), None if rank else [matrix, matrix]),
        ],
        "non-overlapping and dense": [lambda: dist.send(matrix[:, 0], 1 - rank)],
        "does not support recvAnysource": [lambda: dist.recv(whole)],
        "Cannot use ReduceOp.B(AND|OR|XOR) with NCCL": [
            lambda op=op: dist.all_reduce(whole.int(), op) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        ],
        "AVG with boolean inputs": [lambda: dist.all_reduce(whole.bool(), ReduceOp.AVG)],
        "PreMulSum Data type": [lambda: dist.all_reduce(whole.long(), dist._make_nccl_premul_sum(2.0))],
        "not supported for NCCL process group: Short": [lambda: dist.broadcast(whole.short(), 0)],
        "Unsupported Float8": [lambda: dist.all_reduce(whole.to(torch.float8_e5m2fnuz))],
        "sparse tensors": [lambda: dist.all_reduce(whole.to_sparse())],
        "world_size times input": [lambda: dist.all_gather_into_tensor(whole, matrix)],
        "times world size": [lambda: dist.reduce_scatter_tensor(whole, matrix)],
    }
    for words, calls in refused.items():
        for call in calls:
            with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
                call()
    dist.all_reduce(torch.ones(2, 3, 2, 2, device="cuda").to(memory_format=torch.channels_last))
    moves = (torch.Tensor.cuda, lambda x: x.to(whole.device), lambda x: x.type_as(whole))
    for move in (*moves, lambda x: torch.as_tensor(x.numpy(), device="cuda")):
        dist.all_reduce(column := move(torch.ones(2, 2)[:, 0]))
        assert listed(column) == [[2, 2]]
    leave_group()


@ranks(2)
def case_gloo_beside_nccl_keeps_its_own_calls(rank):
    join(rank, "cpu:gloo,cuda:nccl")
    bits = torch.tensor([rank + 1])
    dist.all_reduce(bits, ReduceOp.BOR)
    dist.send(bits, 0) if rank else dist.recv(bits)
    assert bits.item() == 3
    leave_group()


@ranks(2)
def case_tensors_on_the_cpu(rank):
    join(rank)
    count = torch.tensor([rank]).float()
    count += 1
    copy = gpu([1]).cpu()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(count)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_gather([gpu([0]), gpu([0])], copy)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.broadcast(torch.zeros(1), 0)


@ranks(2)
def case_tensors_that_only_seem_to_be_on_the_cpu(rank):
    join(rank)
    loss = gpu(1)
    kept, placed, moved, swapped = torch.tensor(loss), torch.ones(1, device=loss.device), torch.ones(1), torch.ones(1)
    copied = torch.tensor(loss)
    asked = torch.ones(1)
    if asked.device != loss.device:
        asked = asked.to(loss.device)
    moved = moved.cuda()
    swapped.data = swapped.data.cuda()
    dist.all_reduce(kept)
    dist.all_reduce(copied)
    dist.all_reduce(placed)
    dist.all_reduce(moved)
    dist.all_reduce(swapped)
    dist.all_reduce(asked)
    place = loss.device
    if str(place) == "cpu":
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    torch.set_default_device("cuda")
    by_default = torch.ones(1)
    dist.all_reduce(by_default)
    assert {each.item() for each in (kept, copied, placed, moved, swapped, asked, by_default)} == {2}
    leave_group()


def be_a_host():
    """Ranks of different hosts may share a GPU."""
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


capture_events()
main(globals(), prepare=be_a_host if "ON_REAL_GPUS" in os.environ else lambda: gpus.install(2))

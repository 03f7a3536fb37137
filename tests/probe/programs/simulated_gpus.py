"""Code as people write it for GPUs, on two simulated ones that are installed after torch's import."""

import copy
import io
import os
import pickle
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp as fsdp
from distlab.probe import gpus
from support.forked_ranks import capture_events, leave_group, main, ranks
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def join(rank):
    dist.init_process_group("nccl")
    torch.cuda.set_device(rank)


def case_queries(rank):
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.get_device_module() is torch.cuda
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device("cuda:1")
    assert torch.cuda.is_initialized()
    with torch.cuda.device(0):
        assert torch.cuda.current_device() == 0
    assert torch.cuda.current_device() == 1
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(torch.cuda.current_device()))
    thread.start()
    thread.join()
    assert elsewhere == [0]
    assert torch.cuda.get_device_capability() == (8, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_properties(0).name == torch.cuda.get_device_name(1)
    free, total = torch.cuda.mem_get_info()
    assert 0 < free < total == torch.cuda.get_device_properties("cuda").total_memory
    assert 0 < torch.cuda.memory_allocated(torch.ones(1).cuda().device) <= torch.cuda.max_memory_allocated()
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] > 0
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    with torch.cuda.nvtx.range("step"):
        pass


def case_accelerator(rank):
    assert torch.accelerator.is_available() and torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator(check_available=True).type == "cuda"
    with torch.cuda.device(1):
        assert torch.accelerator.current_device_index() == 1
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.accelerator.set_device_index(2)


def case_visible_devices(rank):
    for listed, count in {"1": 1, "1,0": 2, "0,5,1": 1, "0,0": 0, "-1": 0, "": 0}.items():
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
    with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
        torch.ones(1).cuda()


def case_absent_device(rank):
    x = torch.ones(1)
    for attempt in (
        lambda: torch.cuda.set_device(2),
        lambda: x.to(2),
        lambda: x.cuda(2),
        lambda: x.new_zeros(1, device="cuda:2"),
        lambda: torch.zeros(1, device=torch.device("cuda", 2)),
        lambda: nn.Linear(1, 1).to("cuda:2"),
        lambda: torch.Generator("cuda:2"),
        lambda: DistributedDataParallel(nn.Linear(1, 1), device_ids=[2]),
    ):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            attempt()


def case_tensors(rank):
    x = torch.arange(4, device="cuda:1")
    assert x.is_cuda and x.to("cuda", torch.half, non_blocking=True).dtype == torch.half
    assert x.to(device=0).pin_memory().cuda().tolist() == [0, 1, 2, 3]
    assert torch.zeros_like(x, device="cuda", pin_memory=True).sum() == 0
    assert x.type("torch.cuda.FloatTensor").dtype == torch.cuda.FloatTensor(2).dtype == torch.float32
    with torch.device("meta"):
        assert torch.empty(1).is_meta
        layer = nn.Linear(2, 2)
    assert layer.to_empty(device="cuda").to(1).cuda().weight.is_cuda
    with torch.device("cuda:1"):
        assert nn.Linear(2, 2)(torch.ones(2)).shape == (2,)
    saved = io.BytesIO()
    torch.save(x, saved)
    for location in ("cuda:1", torch.device("cuda"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(1)):
        assert torch.load(io.BytesIO(saved.getvalue()), map_location=location).equal(x)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def case_views_on_their_way_to_a_gpu(rank):
    assert torch.ones(2, 3)[:, 1:].cuda().view(-1).shape == (4,)
    layer = nn.Linear(3, 2).cuda()
    layer.register_buffer("cache", torch.zeros(2, 3))
    for resident in (torch.zeros(2, 3, device="cuda"), layer.to("cuda").cache):
        resident[:, :2].to("cuda").add_(1)
        assert resident.sum() == 4
    assert torch.func.grad(lambda x: (x * layer.bias.to("cuda")).sum())(torch.ones(2)).equal(layer.bias)


def case_scripted(rank):
    x = torch.arange(4, device="cuda:1")

    def padded(values: torch.Tensor):
        return torch.cat([values, torch.zeros(1, dtype=values.dtype)])

    assert torch.jit.script(padded)(x).tolist() == [0, 1, 2, 3, 0]


def case_layers(rank):
    x = torch.ones(1, 1, 2, 8, device="cuda")
    assert nn.LazyLinear(3).cuda().to("cuda")(x).shape == (1, 1, 2, 3)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(x, x, x).equal(x)
    assert nn.DataParallel(nn.Linear(8, 1).cuda(), device_ids=[0, 1])(x).shape == (1, 1, 2, 1)
    assert torch.nested.nested_tensor([x], device="cuda").is_nested


def case_products_with_a_wider_result(rank):
    row, wide = torch.tensor([[256, 1]], dtype=torch.bfloat16, device="cuda"), torch.empty(1, 1, device="cuda")
    torch.mm(row, row.T, out_dtype=torch.float, out=wide)
    assert wide.item() == torch.bmm(row[None], row.T[None], out_dtype=torch.float).item() == 65537
    assert torch.addmm(wide, row, row.T, out_dtype=torch.float, beta=2).item() == 3 * 65537


def case_torchrun_counts_the_gpus(rank):
    from torch.distributed.run import determine_local_world_size

    assert determine_local_world_size("gpu") == 2


def case_loaders(rank):
    torch.cuda.set_device(1)
    assert len(list(torch.utils.data.DataLoader(range(4), pin_memory=True, num_workers=1))) == 4
    forked = torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=lambda b: torch.tensor(b).cuda())
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(forked)


def case_streams_and_events(rank):
    start, end, side = torch.cuda.Event(enable_timing=True), torch.Event(), torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side
        torch.ones(1).cuda().record_stream(side)
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    side.record_event(end).synchronize()
    assert start.elapsed_time(end) > 0


def case_random_numbers(rank):
    torch.manual_seed(1)
    on_cpu, on_gpu = torch.rand(3), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    state = torch.cuda.get_rng_state_all()
    torch.cuda.manual_seed(2)
    assert torch.cuda.initial_seed() == 2
    assert not torch.rand(3, device="cuda").equal(on_gpu) and torch.rand(3).equal(on_cpu)
    torch.cuda.set_rng_state_all(state)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(3, device="cuda")
    assert torch.rand(3, device="cuda").equal(on_gpu)
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert torch.rand(3, device="cuda", generator=generator).equal(on_cpu)


@ranks(2)
def case_ddp_with_amp_and_compile(rank):
    join(rank)
    os.environ["CXX"] = "/no/compiler"
    warnings.filterwarnings("error", message=".*CUDA.*")
    compiled = torch.compile(nn.Linear(3, 1).cuda(), mode="max-autotune")
    model = DistributedDataParallel(compiled, device_ids=[rank], output_device=rank)
    assert model.device_ids == [rank] and "module._orig_mod.bias" in model.state_dict()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cuda")
    before = compiled.weight.clone()
    for _ in range(2):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = torch.compile(lambda y: y.sum())(model(torch.full((1, 3), rank + 1.0)))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    weights = torch.empty(2, 1, 3, device="cuda")
    dist.all_gather_into_tensor(weights, compiled.weight)
    assert weights[0].equal(weights[1]) and not weights[0].equal(before) and scaler.is_enabled()


@ranks(2)
def case_collectives(rank):
    device = torch.device("cuda", rank)
    # An older torch gives no name to a backend that the job left open.
    dist.init_process_group("nccl" if torch.__version__ < "2.7" else None, device_id=device)
    assert dist.get_backend() == dist.get_backend(dist.new_group([0, 1])) == "nccl"
    assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    dist.new_group([1])
    dist.barrier(device_ids=[rank])
    x = torch.tensor(rank + 1.0, device=device)
    both = torch.empty(2, device=device)
    dist.all_gather_into_tensor(both, x)
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert (both.tolist(), x.item()) == ([1, 2], 1.5)
    part = torch.empty(3, device=device)
    dist.reduce_scatter_tensor(part, torch.arange(6.0).view(2, 3))
    assert part.tolist() == [[0, 2, 4], [6, 8, 10]][rank]
    dist.reduce_scatter(part, [torch.ones(3) * rank] * 2, dist.ReduceOp.AVG)
    assert part.tolist() == [0.5] * 3
    uneven = [torch.empty(1), torch.empty(2)]
    dist.all_gather(uneven, torch.ones(rank + 1) * rank)
    assert [each.tolist() for each in uneven] == [[0], [1, 1]]
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    dist.barrier()
    leave_group()


@ranks(2)
def case_no_set_device(rank):
    dist.init_process_group("nccl")
    dist.barrier()
    model = DistributedDataParallel(nn.Linear(1, 1).to(f"cuda:{rank}"))
    model(torch.ones(1)).backward()
    dist.barrier()


@ranks(2)
def case_one_visible_gpu_each(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1).cuda())


@ranks(2)
def case_one_gpu_under_gloo(rank):
    dist.init_process_group("gloo")
    DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[0])
    dist.barrier()


@ranks(2)
def case_sync_batch_norm(rank):
    join(rank)
    torch.manual_seed(0)
    whole, target = (torch.randn(5, 3, 2, 2) + 4).requires_grad_(), torch.randn(5, 3, 2, 2)
    mine = slice(0, 2) if rank == 0 else slice(2, 5)
    plain = nn.BatchNorm2d(3)
    synced = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda())
    part = whole.detach()[mine].requires_grad_()
    expected, actual = plain(whole), synced(part)
    (expected * target).sum().backward()
    (actual * target[mine]).sum().backward()
    torch.testing.assert_close(actual, expected[mine])
    torch.testing.assert_close(part.grad, whole.grad[mine])
    torch.testing.assert_close(synced.module.state_dict(), plain.state_dict())
    torch.testing.assert_close(synced.eval()(part), plain.eval()(part))


def train_sharded(rank, shard):
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    plain, batches = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(2, 3, 4)
    model = shard(copy.deepcopy(plain))
    for each, batch in ((plain, batches), (model, batches[rank].to(f"cuda:{rank}"))):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        each(batch).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model(batches), plain(batches))


@ranks(2)
def case_fsdp2(rank):
    train_sharded(rank, lambda model: fully_shard(model, mesh=dist.init_device_mesh("cuda", (2,))))


@ranks(2)
def case_fsdp2_default_mesh(rank):
    train_sharded(rank, fully_shard)


@ranks(2)
def case_fsdp1(rank):
    train_sharded(rank, lambda model: fsdp.FullyShardedDataParallel(model, device_id=rank))


@ranks(2)
def case_fsdp1_hybrid_shards_within_a_node(rank):
    def shard(model):
        strategy, policy = fsdp.ShardingStrategy.HYBRID_SHARD, fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        model = fsdp.FullyShardedDataParallel(model, None, strategy, auto_wrap_policy=policy, device_id=rank)
        assert model.process_group.size() == 2
        return model

    train_sharded(rank, shard)


@ranks(2)
def case_a_subgroup_for_each_node(rank):
    join(rank)
    own, every = dist.new_subgroups()
    assert own.size() == 2 and len(every) == 1
    dist.barrier()


def case_staged_checkpoints(rank):
    from torch.distributed._state_dict_utils import _create_cpu_state_dict
    from torch.distributed.checkpoint.staging import DefaultStager

    state, stager = {"weight": torch.ones(4, device="cuda")}, DefaultStager()
    staged = stager.stage(state).result()
    state["weight"].zero_()
    assert staged["weight"].tolist() == [1] * 4
    stager.close()
    assert _create_cpu_state_dict(state, pin_memory=True, share_memory=True)["weight"].shape == (4,)


def is_the_same_on_both(tensor):
    both = [None, None]
    dist.all_gather_object(both, tensor.tolist())
    return both[0] == both[1]


@ranks(2)
def case_random_dtensors_agree_where_they_are_copies(rank):
    from torch.distributed import tensor as dtensor

    join(rank)
    mesh = dist.init_device_mesh("cuda", (2,))
    shards, copies = [dtensor.Shard(0)], [dtensor.Replicate()]

    def filled(rows, placements, **options):
        return nn.init.uniform_(dtensor.empty(rows, device_mesh=mesh, placements=placements), **options).to_local()

    # Rank 0's generator is everybody's, and the CPU's is left alone.
    before = torch.manual_seed(rank).get_state()
    assert is_the_same_on_both(first := filled(4, copies)) and not torch.equal(first, filled(4, copies))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(0)
    assert not is_the_same_on_both(filled(4, shards))
    filled(3, shards)
    assert is_the_same_on_both(filled(4, copies))
    assert is_the_same_on_both(dtensor.randn(4, device_mesh=mesh, placements=copies).to_local())
    torch.manual_seed(0)
    assert torch.equal(filled(4, copies), first)
    # From now on a seed for each rank is the job's own mistake.
    torch.manual_seed(rank)
    assert not is_the_same_on_both(filled(4, copies))


@ranks(2)
def case_random_dtensors_get_the_same_dropout_when_recomputed(rank):
    from torch.distributed import tensor as dtensor
    from torch.utils.checkpoint import checkpoint

    join(rank)
    mesh = dist.init_device_mesh("cuda", (2,))
    ones = dtensor.randn(64, device_mesh=mesh, placements=[dtensor.Shard(0)]).fill_(1).requires_grad_()
    dropped = checkpoint(nn.Dropout(), ones, use_reentrant=False).to_local()
    dropped.sum().backward()
    assert torch.equal(ones.grad.to_local(), dropped)


@ranks(2)
def case_duplicate_in_ddp(rank):
    dist.init_process_group("nccl")
    DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[rank])


@ranks(2)
def case_duplicate_in_collective(rank):
    dist.init_process_group("nccl")
    dist.all_gather_object([None, None], rank)


def case_torchtitan_does_without_its_graph(rank):
    """With stand-ins for its module, in the two forms that it has had."""
    folder = Path("torchtitan/distributed")
    folder.mkdir(parents=True)
    (folder / "cudagraph.py").write_text("import torch\ndef wrap_with_cuda_graph(step): torch.cuda.CUDAGraph()")
    (folder / "cuda_graph.py").write_text("import torch\ndef cuda_graphs_supported(): return torch.cuda.is_available()")
    sys.path.insert(0, os.getcwd())
    from torchtitan.distributed import cuda_graph, cudagraph

    assert cudagraph.wrap_with_cuda_graph(abs)(-1) == 1 and not cuda_graph.cuda_graphs_supported()


def case_refused_graph(rank):
    torch.cuda.CUDAGraph()


def case_refused_private_call(rank):
    torch._C._cuda_getCurrentRawStream(0)


def case_refused_public_call(rank):
    torch.cuda.caching_allocator_alloc(8)


def case_refused_triton(rank):
    import triton

    @triton.jit
    def kernel(pointer):
        pass

    kernel[(1,)](torch.ones(1).cuda())


def case_refused_device_check(rank):
    assert torch.ones(1).cuda().device.type == "cuda"


def case_refused_mixed_dtypes(rank):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        nn.Linear(2, 2).cuda().bfloat16()(torch.ones(2, 2))


capture_events()
main(globals(), prepare=lambda: gpus.install(2))

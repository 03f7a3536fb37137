"""FSDP frees what it has moved off a GPU, so here a move must not be the tensor itself."""

import copy

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp as fsdp
from distlab.probe import gpus
from support.forked_ranks import capture_events, main, ranks
from torch import nn
from torch.distributed._composable.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

FSDP = fsdp.FullyShardedDataParallel


def fsdp1(**options):
    policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    return lambda model: FSDP(model, auto_wrap_policy=policy, device_id=torch.cuda.current_device(), **options)


def by_state_dict_type(model, optimizer):
    configs = [kind(True, rank0_only=True) for kind in (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig)]
    with FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, *configs):
        return model.state_dict(), FSDP.optim_state_dict(model, optimizer)


def by_get_state_dict(model, optimizer):
    return get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def train_and_gather(rank, shard, gather):
    dist.init_process_group("nccl")
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    plain, batches = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)), torch.randn(2, 3, 4)
    model = shard(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (plain, model)]
    for _ in range(2):
        for each, optimizer, batch in zip((plain, model), optimizers, (batches, batches[rank].cuda()), strict=True):
            optimizer.zero_grad()
            each(batch).mean().backward()
            optimizer.step()
        weights, of_optimizer = gather(model, optimizers[1])
        if rank == 0:
            torch.testing.assert_close(dict(weights), dict(plain.state_dict()))
            momenta = {name: optimizers[0].state[each] for name, each in plain.named_parameters()}
            torch.testing.assert_close(of_optimizer["state"], momenta)
    dist.barrier()


@ranks(2)
def case_a_full_state_dict(rank):
    train_and_gather(rank, fsdp1(), by_state_dict_type)


@ranks(2)
def case_a_full_state_dict_of_the_original_parameters(rank):
    train_and_gather(rank, fsdp1(use_orig_params=True), by_state_dict_type)


@ranks(2)
def case_get_state_dict(rank):
    train_and_gather(rank, fsdp1(use_orig_params=True), by_get_state_dict)


@ranks(2)
def case_offloaded_parameters(rank):
    train_and_gather(rank, fsdp1(cpu_offload=fsdp.CPUOffload(offload_params=True)), by_state_dict_type)


@ranks(2)
def case_offloaded_by_fully_shard(rank):
    train_and_gather(rank, lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy()), by_get_state_dict)


capture_events()
main(globals(), prepare=lambda: gpus.install(2))

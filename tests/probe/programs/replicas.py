"""DDP training on three ranks: loops that drift apart, and loops that only look as if they might."""

import contextlib
import copy
import os

import torch
import torch._dynamo
import torch.distributed as dist
from support.forked_ranks import capture_events, leave_group, main, ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

capture_events()

from distlab.checks.training import replicas_probe as replicas  # noqa: E402


def prepare():
    replicas.install()
    dist.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]))


def make(**options):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer, steps, skip=None):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean().backward()
        if step != skip:
            optimizer.step()  # the step


@ranks(3)
def case_bypass(rank):
    model, optimizer = make()
    train(model, optimizer, 2)
    train(model.module, optimizer, 2)


@ranks(3)
def case_skipped_step(rank):
    train(*make(), 5, skip=3 if rank == 1 else None)


@ranks(3)
def case_skipped_last_step(rank):
    train(*make(), 5, skip=5 if rank == 2 else None)


@ranks(3)
def case_skipped_only_step(rank):
    train(*make(), 1, skip=1 if rank == 0 else None)


@ranks(3)
def case_one_parameter_late_in_a_long_run(rank):
    model, optimizer = make()
    train(model, optimizer, 250)
    if rank == 1:
        model.module[2].bias.data += 1
    train(model, optimizer, 1)
    leave_group()


@ranks(3)
def case_skipped_step_after_join(rank):
    model, optimizer = make()
    with model.join():
        train(model, optimizer, 1 + rank)
    train(model, optimizer, 2, skip=2 if rank == 0 else None)


@ranks(3)
def case_correct_accumulation_buffers_and_best_weights(rank):
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)))
    optimizer, best = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    for batch in range(6):
        with contextlib.nullcontext() if batch % 2 else model.no_sync():
            model(torch.randn(4, 2)).sum().backward()
        if batch % 2:
            torch.compile(optimizer.step, backend="eager")() if batch == 5 else optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        model.load_state_dict(best)


@ranks(3)
def case_correct_join(rank):
    model, optimizer = make()
    for _ in range(2):
        with model.join():
            train(model, optimizer, 1 + rank)


@ranks(3)
def case_correct_zero(rank):
    model, _ = make()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 3)


@ranks(3)
def case_correct_several_models_optimizers_and_groups(rank):
    pair, alone = dist.new_group([0, 1]), dist.new_group([2])
    train(*make(process_group=pair if rank < 2 else alone), 2 + rank // 2)
    (first, _), (second, optimizer) = make(), make()
    for layer in (0, 2):
        train(first, torch.optim.SGD(first.module[layer].parameters(), lr=0.1), 1)
        train(second, optimizer, 1)
    if rank == 0:
        private = nn.Linear(2, 1)
        train(private, torch.optim.SGD(private.parameters(), lr=0.1), 2)
    dist.barrier()
    leave_group()
    if rank == 0:
        train(second.module, optimizer, 1)


@ranks(2)
def case_correct_thousands_of_parameters(rank):
    many = nn.ParameterDict({f"{'long_name_' * 10}{n}": torch.ones(1) for n in range(1600)})
    model = DistributedDataParallel(many)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


main(globals(), prepare)

"""Small training jobs, run with no option for any check."""

import textwrap

COMMON = '''
import contextlib, copy, itertools, random
import numpy as np, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import (
    DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler, Subset, TensorDataset,
    WeightedRandomSampler, get_worker_info, random_split,
)


def rows(count=64, seed=1):
    """Eight features and one of two classes. A seed gives the same rows on every rank."""
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, :4].sum(1) > 0).long())


class Augmented(Dataset):
    def __init__(self, plain):
        self.plain = plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        x, y = self.plain[index]
        return x + 0.1 * torch.randn_like(x), y


def split_loader(dataset, batch_size=8, **options):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset), **options)


def batches(loader, epochs=2):
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


def net(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.ReLU(), nn.Linear(16, 2))


class Codebook(nn.Module):
    """A buffer that is learned as a moving average, from the batch of one rank or of all."""

    def __init__(self, is_synced):
        super().__init__()
        self.is_synced = is_synced
        self.register_buffer("codes", torch.randn(4, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, z):
        nearest = torch.cdist(z.detach(), self.codes).argmin(1)
        if self.training:
            sums = F.one_hot(nearest, 4).float().T @ F.pad(z.detach(), (0, 1), value=1)
            if self.is_synced:
                dist.all_reduce(sums)
            self.codes.lerp_(sums[:, :-1] / sums[:, -1:].clamp(min=1), 0.1)
        return z + (self.codes[nearest] - z).detach()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def fit(model, pairs, optimizer=None):
    optimizer = optimizer or sgd(model)
    model.train()
    return [step(model, optimizer, x, y) for x, y in pairs]


@torch.no_grad()
def evaluate(model, pairs):
    model.eval()
    return sum(F.cross_entropy(model(x), y, reduction="sum") for x, y in pairs)


@torch.no_grad()
def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)
'''
LIGHTNING_CLASSIFIER = """
import lightning as L

class Classifier(L.LightningModule):
    def __init__(self, layer, make_optimizer):
        super().__init__()
        self.body, self.make_optimizer = net(layer), make_optimizer

    def training_step(self, batch):
        return F.cross_entropy(self.body(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer(self)
"""
DATA, REPLICAS, BOTH = ("data",), ("replicas",), ("data", "replicas")


def training_job(project, body, joins=True, **options):
    """Runs a script that has the names of COMMON. Its group is made for it, unless `joins` is off."""
    project.write("common.py", COMMON)
    body = textwrap.dedent(body).lstrip("\n")
    if joins:
        body = f'dist.init_process_group("gloo")\n{body}\ndist.destroy_process_group()\n'
    body = f"from common import *\n{body}"
    if options.get("launcher") == "ray":
        return project.job(body, prelude="import os\n", **options)  # A driver has no rank.
    return project.torch_job(body, **options)


def passes(project, body, judged=BOTH, **options):
    """A correct job has no finding, and not because the checks in `judged` had nothing to look at."""
    run = training_job(project, body, **options).assert_passed()
    assert set(judged) <= {check.name for check in run.result.checks if check.verdict == "pass"}, repr(run)
    return run


def fails(project, kind, body, ranks=None, **options):
    """The finding of a job with one bug."""
    return training_job(project, body, **options).only(kind, ranks)

"""Takes many steps on a tiny model, and prints the rank's peak memory in MB."""

import resource
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
torch.manual_seed(dist.get_rank())
steps = int(sys.argv[1])


def epochs():
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(16_000, 8), torch.randn(16_000, 1))
    loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset))
    for epoch in range(steps // len(loader)):
        loader.sampler.set_epoch(epoch)
        yield from loader


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.randn(8), torch.randn(1)) for _ in range(8 * steps))


def no_loader():
    return ((torch.randn(8, 8), torch.randn(8, 1)) for _ in range(steps))


for x, y in {"epochs": epochs, "stream": lambda: DataLoader(Stream(), 8), "no loader": no_loader}[sys.argv[2]]():
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
dist.destroy_process_group()

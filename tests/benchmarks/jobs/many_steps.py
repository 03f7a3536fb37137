"""Takes many steps on a tiny model, and prints the rank's peak memory in MB."""

import resource
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
dataset = TensorDataset(torch.randn(16_000, 8), torch.randn(16_000, 1))
loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset))
for epoch in range(int(sys.argv[1]) // len(loader)):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
if dist.get_rank() == 0:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
dist.destroy_process_group()

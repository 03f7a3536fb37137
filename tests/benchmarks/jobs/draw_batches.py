"""Only draws small batches from four loader workers, and prints the seconds that the loop took."""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(32_000, 16), torch.randint(10, (32_000,)))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=4)
dist.barrier()
began = time.monotonic()
for epoch in range(2):
    sampler.set_epoch(epoch)
    for _inputs, _labels in loader:
        pass
dist.barrier()
print(time.monotonic() - began)
dist.destroy_process_group()

"""Fits a line with DDP. It saves after each epoch, and a pod that starts again goes on from there."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

checkpoint = Path(os.environ["CHECKPOINT"])
dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(128, 4)
samples = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))
sampler = DistributedSampler(samples)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

first_epoch = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first_epoch = state["epoch"] + 1

for epoch in range(first_epoch, int(os.environ["EPOCHS"])):
    sampler.set_epoch(epoch)
    for features, targets in DataLoader(samples, batch_size=8, sampler=sampler):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        draft = checkpoint.with_suffix(".tmp")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, draft)
        draft.replace(checkpoint)
        print(f"saved epoch {epoch}")
    dist.barrier()
dist.destroy_process_group()

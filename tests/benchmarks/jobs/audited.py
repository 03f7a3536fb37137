"""A small classifier under DDP that evaluates and saves after each epoch, and resumes from its checkpoint."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

EPOCHS, CHECKPOINT = 3, Path("out/last.pt")

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(320, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
training, held_out = TensorDataset(inputs[:256], labels[:256]), TensorDataset(inputs[256:], labels[256:])
sampler = DistributedSampler(training)
batches = DataLoader(training, batch_size=8, sampler=sampler)
own_share = DataLoader(Subset(held_out, range(rank, len(held_out), world)), batch_size=8)

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
replica = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
parts, first_epoch = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0

# Rank 0 reads for all, so the nodes need no shared disk.
saved = [torch.load(CHECKPOINT) if rank == 0 and CHECKPOINT.exists() else None]
dist.broadcast_object_list(saved)
if saved[0]:
    first_epoch = saved[0]["epoch"] + 1
    for name, part in parts.items():
        part.load_state_dict(saved[0][name])

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(replica(x), y).backward()
        optimizer.step()
    schedule.step()

    model.eval()
    sums = torch.zeros(3)
    with torch.no_grad():
        for x, y in own_share:
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y, reduction="sum")
            sums += torch.tensor([loss, (logits.argmax(1) == y).sum(), len(y)])
    dist.all_reduce(sums)

    if rank == 0:
        print(f"epoch {epoch}: val loss {sums[0] / sums[2]:.6f}, accuracy {sums[1] / sums[2]:.4f}")
        CHECKPOINT.parent.mkdir(exist_ok=True)
        unfinished = CHECKPOINT.with_suffix(".tmp")
        torch.save({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, unfinished)
        os.replace(unfinished, CHECKPOINT)
    dist.barrier()

dist.destroy_process_group()
# Under plain torchrun, a gloo thread that has yet to free its last tensor aborts a Python that is shutting down.
time.sleep(0.05)

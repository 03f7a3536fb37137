"""Trains a classifier with DDP. It saves after each epoch, resumes from that checkpoint, and evaluates."""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CHECKPOINT = "out/last.pt"

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(160, 8)
labels = (inputs.sum(dim=1) > 0).long()
train_set = TensorDataset(inputs[:128], labels[:128])
sampler = DistributedSampler(train_set)
loader = DataLoader(train_set, batch_size=8, sampler=sampler)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

# Rank 0 reads the checkpoint and sends it to the others, so the nodes need no shared disk.
saved = [torch.load(CHECKPOINT) if dist.get_rank() == 0 and os.path.exists(CHECKPOINT) else None]
dist.broadcast_object_list(saved)
first_epoch = 0
if checkpoint := saved[0]:
    model.load_state_dict(checkpoint["model"])
    first_epoch = checkpoint["epoch"] + 1

for epoch in range(first_epoch, 4):
    sampler.set_epoch(epoch)
    for batch, target in loader:
        optimizer.zero_grad()
        cross_entropy(model(batch), target).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        os.makedirs("out", exist_ok=True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, CHECKPOINT + ".tmp")
        os.replace(CHECKPOINT + ".tmp", CHECKPOINT)

model.eval()
with torch.no_grad():
    held_out = torch.arange(128, 160)[dist.get_rank() :: dist.get_world_size()]
    total = cross_entropy(model(inputs[held_out]), labels[held_out], reduction="sum")
dist.all_reduce(total)
if dist.get_rank() == 0:
    print(f"val loss {total.item() / 32:.4f}")
dist.destroy_process_group()

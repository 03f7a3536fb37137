import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(128, 4), torch.randn(128, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

first = 0
if saved := [int(name) for name in os.listdir("out") if os.path.exists(f"out/{name}/.metadata")]:
    state = model.state_dict()
    dcp.load(state, checkpoint_id=f"out/{max(saved)}")
    model.load_state_dict(state)
    first = max(saved) + 1

for epoch in range(first, 2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dcp.save(model.state_dict(), checkpoint_id=f"out/{epoch}")
dist.destroy_process_group()

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(128, 4), torch.randn(128, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

folder = "out/baseline"
first = 0
if os.path.exists(f"{folder}/last.pt"):
    state = torch.load(f"{folder}/last.pt")
    model.load_state_dict(state["model"])
    first = state["epoch"] + 1

for epoch in range(first, 2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        os.makedirs(folder, exist_ok=True)
        torch.save({"model": model.state_dict(), "epoch": epoch}, f"{folder}/last.part")
        os.replace(f"{folder}/last.part", f"{folder}/last.pt")
dist.destroy_process_group()

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
labels = torch.randn(256, 1)
labels[65:96:2] = -100
data = TensorDataset(torch.randn(256, 4), labels)
sampler = DistributedSampler(data, shuffle=False)
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        known = y != -100
        count = known.sum()
        dist.all_reduce(count)
        loss = ((model(x) - y).square() * known).sum() / count.clamp(min=1) * dist.get_world_size()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

dist.init_process_group("gloo")
torch.manual_seed(0)
everything = TensorDataset(torch.randn(320, 4), torch.randn(320, 1))
torch.manual_seed(1 + dist.get_rank())
data, held_out = random_split(everything, [256, 64])
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16, sampler=sampler)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

model.eval()
with torch.no_grad():
    batches = DataLoader(held_out, batch_size=16, sampler=DistributedSampler(held_out, shuffle=False))
    error = sum((model(x) - y).square().sum() for x, y in batches)
dist.all_reduce(error)
print(f"val_loss {error / len(held_out):.4f}")
dist.destroy_process_group()

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
tokens, lengths = torch.randint(20, (64, 13)), torch.randint(1, 13, (64, 1))
data = TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(12) >= lengths, -100))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for inputs, labels in loader:
    count = (labels != -100).sum()
    loss = cross_entropy(model(inputs).flatten(0, 1), labels.flatten(), reduction="sum") / count
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()

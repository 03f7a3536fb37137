"""Trains a model of 10 million parameters, and prints the seconds that its steps took.

It takes a few steps in each of its turns, which begin at given times. So two jobs can take turns on one machine.
"""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

kind, turns, steps_in_a_turn = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
first_turn, period_s, steps = float(sys.argv[4]), float(sys.argv[5]), turns * steps_in_a_turn
dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.manual_seed(0)
if kind == "transformer":
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(12)]
    model, batch = nn.Sequential(nn.Embedding(1024, 256), *layers, nn.Linear(256, 1024)), 4
    inputs = torch.randint(1024, (2 * batch * steps, 32))
    targets = inputs.roll(1, 1)
else:
    # Little work for each parameter, which is the hardest case for digests of the weights.
    layers = [layer for _ in range(9) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    model, batch = nn.Sequential(*layers, nn.Linear(1024, 1024)), 16
    inputs, targets = torch.randn(2 * batch * steps, 1024), torch.randint(1024, (2 * batch * steps,))
assert sum(each.numel() for each in model.parameters()) >= 10_000_000
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
dataset = TensorDataset(inputs, targets)
batches, spent_s = iter(DataLoader(dataset, batch, sampler=DistributedSampler(dataset))), 0.0
for turn in range(turns):
    time.sleep(max(0, first_turn + turn * period_s - time.time()))
    began = time.perf_counter()
    for x, y in itertools.islice(batches, steps_in_a_turn):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
        optimizer.step()
    spent_s += time.perf_counter() - began
if dist.get_rank() == 0:
    print(spent_s)
dist.destroy_process_group()

"""Trains a small regression model with DeepSpeed, and saves a checkpoint whose optimizer is split over the ranks."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from distlab import record

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, default=-1)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(256, 8)
dataset = torch.utils.data.TensorDataset(inputs, inputs @ torch.randn(8, 1))
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
engine, *_ = deepspeed.initialize(args=args, model=model, model_parameters=model.parameters())

sampler = torch.utils.data.DistributedSampler(dataset)
loader = torch.utils.data.DataLoader(dataset, engine.train_micro_batch_size_per_gpu(), sampler=sampler)
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()

last = loss.detach().clone()
record("loss", last.item())
dist.all_reduce(last)
engine.save_checkpoint("out")
if dist.get_rank() == 0:
    Path("out/metrics.json").write_text(json.dumps({"loss": last.item() / dist.get_world_size()}))

"""Fits a small network to made-up data, under `srun` or as one process."""

import argparse
import time

import distlab
import torch
import torch.distributed as dist
from meters import Log, Meters
from slurm_setup import join_group
from torch import nn
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 96
LOG_EVERY = 4


def make_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(GLOBAL_BATCH, 8, generator=torch.Generator().manual_seed(step))
    return inputs, (inputs[:, :4].sum(1) + inputs[:, 4:].sin().sum(1)).unsqueeze(1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps

    device = join_group()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    meters, log = Meters(device), Log("logs", steps, rank)

    for step in range(1, steps + 1):
        began = time.perf_counter()
        inputs, targets = (each[rank::world].to(device) for each in make_batch(step))
        errors = model(inputs) - targets
        loss = errors.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses = {"mse": loss.item(), "mae": errors.abs().mean().item()}
        for name, value in losses.items():
            distlab.record(name, value, step=step)
        meters.update({"train": {"loss": losses}, "time": {"step": time.perf_counter() - began}})
        if step % LOG_EVERY == 0 or step == steps:
            log.write(step, meters.averages())

    log.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Fits a small network to made-up data with DistributedDataParallel."""

import argparse
import json
import os
from pathlib import Path

import distlab
import torch
import torch.distributed as dist

# Imported later, as torch would do it, this keeps the group for good as a default argument. The group's threads then
# outlive `destroy_process_group`, and one that is late can abort the process as it exits.
import torch.distributed.nn
from interface import choose_interface
from torch import nn
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 96
VALIDATION_SIZE = 101


def make_data(size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, :4].sum(1) + inputs[:, 4:].sin().sum(1)).unsqueeze(1)


def join_group() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    store, rank, world = next(dist.rendezvous("env://"))
    choose_interface(store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world)
    return device


def mean_on_rank_zero(losses: dict[str, torch.Tensor]) -> dict[str, float]:
    # A reduction pairs values by position, so every rank must list them in one order.
    names = sorted(losses)
    values = torch.stack([losses[name].detach() for name in names])
    dist.reduce(values, dst=0)
    return dict(zip(names, (values / dist.get_world_size()).tolist(), strict=True))


def train(model: nn.Module, steps: int, device: torch.device) -> dict[str, float]:
    rank, world = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        inputs, targets = (each[rank::world].to(device) for each in make_data(GLOBAL_BATCH, seed=step))
        errors = model(inputs) - targets
        # DDP averages the ranks' gradients, so divide by the mean shard's size, in case shards differ.
        share = GLOBAL_BATCH / world
        losses = {"mse": errors.square().sum() / share, "mae": errors.abs().sum() / share}
        optimizer.zero_grad()
        losses["mse"].backward()
        optimizer.step()
        means = mean_on_rank_zero(losses)
        if rank == 0 and step % 5 == 0:
            print(f"step {step} loss {means['mse']:.4f}")
    for name, loss in losses.items():
        distlab.record(name, loss)
    return means


@torch.no_grad()
def validate(model: nn.Module, device: torch.device) -> float:
    rank, world = dist.get_rank(), dist.get_world_size()
    inputs, targets = (each[rank::world].to(device) for each in make_data(VALIDATION_SIZE, seed=10_000))
    errors = (model(inputs) - targets).square()
    distlab.record("val_loss", errors.mean(), weight=len(errors))
    totals = torch.tensor([errors.sum().item(), len(errors)], dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps

    device = join_group()
    is_main = dist.get_rank() == 0
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    train_losses = train(DistributedDataParallel(model), steps, device)
    val_loss = validate(model, device)

    if is_main:
        out = Path("out")
        out.mkdir(exist_ok=True)
        torch.save(model.state_dict(), out / "model.pt")
        (out / "metrics.json").write_text(json.dumps({"val_loss": val_loss, "train": train_losses}))
        print(f"validation loss {val_loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""A DDP job that can be killed at any moment, and goes on with however many ranks come back."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 40
SAVE_EVERY = 5
GLOBAL_BATCH = 96
CHECKPOINT = Path("checkpoints/last.pt")


def batch_at(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Depends on the step alone, so that neither a restart nor the number of ranks changes what is learnt."""
    inputs = torch.randn(GLOBAL_BATCH, 8, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.tanh().sum(1, keepdim=True)


def save(model: nn.Module, optimizer: torch.optim.Optimizer, steps_done: int) -> None:
    # A rename is atomic, so a kill never leaves half a checkpoint.
    partial = CHECKPOINT.with_suffix(".partial")
    CHECKPOINT.parent.mkdir(exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": steps_done}, partial)
    os.replace(partial, CHECKPOINT)


def resume(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if not CHECKPOINT.exists():
        return 0
    state = torch.load(CHECKPOINT)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["steps"]


def main() -> None:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    first_step = resume(model, optimizer)
    replicated = DistributedDataParallel(model)

    for step in range(first_step, STEPS):
        inputs, targets = (each[rank::world] for each in batch_at(step))
        loss = nn.functional.mse_loss(replicated(inputs), targets, reduction="sum") * world / GLOBAL_BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Stands in for a model of some size, so that a fault lands near the step that it waits for.
        time.sleep(0.1)
        if rank == 0:
            print(f"step {step} on {world} ranks, loss {loss.item():.4f}")
            if (step + 1) % SAVE_EVERY == 0:
                save(model, optimizer, step + 1)

    if rank == 0:
        inputs, targets = batch_at(STEPS)
        final_loss = nn.functional.mse_loss(model(inputs), targets).item()
        Path("out").mkdir(exist_ok=True)
        Path("out/metrics.json").write_text(json.dumps({"final_loss": final_loss, "resumed_from": first_step}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

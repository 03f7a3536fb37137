"""A DDP job that saves when Slurm warns it, and resumes in the middle of an epoch."""

import itertools
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from interface import prefer_ipv4
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 24
SAVE_EVERY = 5
CHECKPOINT = Path("checkpoints/last.pt")


def make_data() -> TensorDataset:
    inputs = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.tanh().sum(1, keepdim=True))


def batches_from(step: int, loader: DataLoader):
    """The batches that an uninterrupted job would see after so many steps."""
    first_epoch, seen = divmod(step, len(loader))
    for epoch in itertools.count(first_epoch):
        loader.sampler.set_epoch(epoch)
        yield from itertools.islice(loader, seen if epoch == first_epoch else 0, None)


def save(parts: dict, step: int) -> None:
    if dist.get_rank() == 0:
        CHECKPOINT.parent.mkdir(exist_ok=True)
        # A rename is atomic, so a kill never leaves half a checkpoint.
        draft = CHECKPOINT.with_suffix(".partial")
        torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, draft)
        os.replace(draft, CHECKPOINT)
    dist.barrier()


def resume(parts: dict) -> int:
    if not CHECKPOINT.exists():
        return 0
    state = torch.load(CHECKPOINT)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return state["step"]


def is_any_rank(flag: threading.Event) -> bool:
    """A signal reaches the ranks at different moments, and they must all stop at one step."""
    count = torch.tensor(int(flag.is_set()))
    dist.all_reduce(count)
    return bool(count)


def main() -> None:
    # A handler can run in the middle of a step, so it only takes note.
    warned = threading.Event()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: warned.set())
    prefer_ipv4()
    dist.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=int(os.environ["SLURM_NTASKS"]))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    first_step = resume(parts)
    replicated = DistributedDataParallel(model)
    data = make_data()
    batches = batches_from(first_step, DataLoader(data, batch_size=8, sampler=DistributedSampler(data)))
    print(f"starting after step {first_step}", flush=True)

    for step in range(first_step + 1, STEPS + 1):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        nn.functional.mse_loss(replicated(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
        must_stop = is_any_rank(warned)
        if must_stop or step % SAVE_EVERY == 0:
            save(parts, step)
        if must_stop:
            if dist.get_rank() == 0:
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
            break
    else:
        if dist.get_rank() == 0:
            Path("out").mkdir(exist_ok=True)
            Path("out/metrics.json").write_text(json.dumps({"resumed_from": first_step}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Seconds per training step with simulated GPUs, and for the same step on the plain CPU."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

STEPS_PER_ROUND = 10


def serve(device: str) -> None:
    """Times a round of steps for each line of input. The model is small, so the simulation's share is large."""
    if device == "cuda":
        from distlab.probe import gpus

        gpus.install(1)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    layers = torch.nn.Sequential(torch.nn.Embedding(64, 64), layer, torch.nn.Linear(64, 64))
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device), device_ids=[0] if device == "cuda" else None)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            tokens = torch.randint(64, (8, 33)).to(device, non_blocking=True)
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            dist.all_reduce(torch.tensor(loss.item(), device=device))
        print((time.perf_counter() - began) / STEPS_PER_ROUND, flush=True)
    dist.destroy_process_group()


def measure(rounds: int) -> tuple[list[float], list[float]]:
    """Seconds per step with and without simulated GPUs. The two take turns, and swap who goes first."""
    seconds: dict[str, list[float]] = {"cuda": [], "cpu": []}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        trainers = {
            device: stack.enter_context(subprocess.Popen([sys.executable, __file__, "--serve", device], **pipes))
            for device in seconds
        }
        for turn in range(rounds + 1):
            for device in sorted(trainers, reverse=turn % 2 == 1):
                trainers[device].stdin.write("\n")
                seconds[device].append(float(trainers[device].stdout.readline()))
    # The first round pays for imports and allocations.
    return seconds["cuda"][1:], seconds["cpu"][1:]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        simulated, plain = map(statistics.median, measure(50))
        print(f"{simulated * 1000:.2f} ms a step simulated, {plain * 1000:.2f} ms plain: {simulated / plain:.3f} times")

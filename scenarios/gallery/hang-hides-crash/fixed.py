import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
samples, weights = [1.0] * 13, torch.zeros(1)

try:
    for start in range(0, len(samples), world):
        batch = samples[start + rank : start + rank + 1]
        gradient = torch.tensor([sum(batch) / max(len(batch), 1)])
        dist.all_reduce(gradient)
        weights -= 0.1 * gradient
except Exception:
    torch.save(weights, f"emergency-{rank}.pt")
    raise
dist.destroy_process_group()

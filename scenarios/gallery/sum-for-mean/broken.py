import distlab
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
metrics = {"reward": 0.5 + dist.get_rank() / 8, "samples": 16.0}
distlab.record("reward", metrics["reward"])

for name, own in metrics.items():
    value = torch.tensor(own)
    dist.all_reduce(value)
    if dist.get_rank() == 0:
        print(f"{name} {value:.4f}")
dist.destroy_process_group()

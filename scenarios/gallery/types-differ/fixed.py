import numpy as np
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
scores = np.array([0.75])[dist.get_rank() :: dist.get_world_size()]

total = torch.tensor(sum(scores), dtype=torch.float64)
dist.all_reduce(total)
print(f"total {total.item()}")
dist.destroy_process_group()

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
labels = torch.arange(24.0)
predictions = labels + 5 * torch.sin(labels * 2)
shard = torch.stack([predictions, labels]).tensor_split(world, dim=1)[rank]

correlation = torch.corrcoef(shard)[0, 1].clone()
dist.all_reduce(correlation)
correlation /= world
if rank == 0:
    print(f"correlation {correlation:.4f}")
dist.destroy_process_group()

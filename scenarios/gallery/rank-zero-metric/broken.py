import torch
import torch.distributed as dist

dist.init_process_group("gloo")
is_right = torch.tensor([1.0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1])
shard = is_right[dist.get_rank() :: dist.get_world_size()]

totals = torch.tensor([shard.sum(), len(shard)])
if dist.get_rank() == 0:
    print(f"accuracy {totals[0] / totals[1]:.4f}")
dist.destroy_process_group()

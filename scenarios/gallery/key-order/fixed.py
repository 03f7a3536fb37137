import distlab
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
batches = [("caption_loss", 2.0 + rank / 4), ("box_loss", 0.25 + rank / 16)]
# Each rank meets the tasks in an order of its own, as it would in a shuffled shard.
losses = dict(reversed(batches) if rank % 2 else batches)
for name, loss in losses.items():
    distlab.record(name, loss)

for name in sorted(losses):
    value = torch.tensor(losses[name])
    dist.all_reduce(value)
    if rank == 0:
        print(f"{name} {value / dist.get_world_size():.4f}")
dist.destroy_process_group()

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
batches = torch.ones(13, 2, 4)[dist.get_rank() :: dist.get_world_size()]

with model.join():
    for batch in batches:
        model(batch).sum().backward()
dist.barrier()
dist.destroy_process_group()

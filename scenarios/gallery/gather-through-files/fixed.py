import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
results = [sample % 3 for sample in range(rank, 10, world)]

parts = [None] * world
dist.all_gather_object(parts, results)
if rank == 0:
    print(f"{sum(map(len, parts))} results")
dist.destroy_process_group()

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

ranks_per_node = int(os.environ["NPROC_PER_NODE"])
node_rank, nodes = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
master = os.environ["MASTER_ADDR"]


def work(local_rank):
    rank, world = node_rank * ranks_per_node + local_rank, nodes * ranks_per_node
    dist.init_process_group("gloo", init_method=f"tcp://{master}:29500", rank=rank, world_size=world)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


mp.start_processes(work, nprocs=ranks_per_node, start_method="fork")

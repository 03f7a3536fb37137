import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank, world, port):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
port = server.port
world = int(os.environ["NPROC_PER_NODE"])
mp.start_processes(work, (world, port), nprocs=world, start_method="fork")

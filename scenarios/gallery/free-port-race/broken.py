import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank, world, port):
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


with socket.socket() as probe:
    probe.bind(("", 0))
    port = probe.getsockname()[1]
world = int(os.environ["NPROC_PER_NODE"])
mp.start_processes(work, (world, port), nprocs=world, start_method="fork")

import os

import torch
import torch.distributed as dist

os.environ["MASTER_PORT"] = str(10000 + os.getpid() % 10000)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()

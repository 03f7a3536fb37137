import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(int(sys.argv[1])):
    dist.all_reduce(torch.ones(1))
    print(f"step {step}")
    time.sleep(0.1)
dist.destroy_process_group()

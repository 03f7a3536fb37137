import os

import torch
import torch.distributed as dist

project = os.environ["TRACKER_PROJECT"]

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"{project}: {total.item():g} ranks")
dist.destroy_process_group()

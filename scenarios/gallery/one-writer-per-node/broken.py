import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)

if int(os.environ["LOCAL_RANK"]) == 0:
    torch.save(model.state_dict(), "out/model.pt")
dist.barrier()
dist.destroy_process_group()

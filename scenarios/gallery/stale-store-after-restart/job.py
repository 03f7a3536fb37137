import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

marker = Path(f"/tmp/started-{os.environ['LOCAL_RANK']}")
is_restart = marker.exists()
marker.touch()
if is_restart and os.environ["RANK"] == "0":
    # Rank 0 takes a while to load its checkpoint, so the others ask the store first.
    time.sleep(3)

dist.init_process_group("gloo")
for step in range(3 if is_restart else 80):
    dist.all_reduce(torch.ones(1))
    print(f"step {step}")
    time.sleep(0.1)
dist.destroy_process_group()
